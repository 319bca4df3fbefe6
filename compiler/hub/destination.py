"""Where a tuned model goes: one file, or a folder with its source's layout."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.files import atomic
from onnx_autodiff.compiler.files.protos import Parts
from onnx_autodiff.compiler.files.save import data_path, write_model
from onnx_autodiff.compiler.hub import config_edits, layout, ownership
from onnx_autodiff.compiler.hub.companions import Companions
from onnx_autodiff.compiler.hub.data_record import DataRecord
from onnx_autodiff.compiler.hub.layout import CONFIG
from onnx_autodiff.compiler.hub.location import Location
from onnx_autodiff.compiler.hub.repository import hub_address

_OTHER_FORMATS = (
    ".safetensors .npz .npy .pt .pth .pte .ckpt .pkl .pickle .joblib .gguf .ggml .h5 .hdf5 .keras .tflite "
    ".mlmodel .mlpackage .ort .engine .zip .tar .gz .tgz .csv .tsv .json .jsonl .parquet"
)


def require_onnx_name(path: Path) -> None:
    """Refuse a name that promises another format."""
    if path.suffix.lower() in _OTHER_FORMATS.split():
        raise AutodiffError(
            f"Cannot write '{path}': the output is an ONNX model, not a {path.suffix} file. "
            f"Name it '{path.with_suffix('.onnx')}'."
        )


@dataclass(frozen=True)
class Destination:
    path: Path  # The file, or the folder.
    is_folder: bool
    location: Location
    companions: Companions
    # What the model is to remember of its data. None keeps what its source remembers.
    record: DataRecord | None = None

    @classmethod
    def of(cls, output: str | os.PathLike[str], location: Location, companions: Companions) -> Destination:
        """A trailing slash, or a folder that exists, means a folder. Note that `Path` drops the slash."""
        text, path = os.fspath(output), Path(output)
        if not text or hub_address(output):
            raise UsageError(f"Cannot write '{hub_address(output) or ''}'. Name a local file or folder.")
        is_folder = os.path.basename(text) in ("", ".", "..") or os.path.isdir(path)
        if not is_folder:
            require_onnx_name(path)
        return cls(path.resolve() if path.name in ("", "..") else path, is_folder, location, companions)

    def recording(self, record: DataRecord | None) -> Destination:
        return replace(self, record=record)

    @property
    def file(self) -> Path:
        """The .onnx file."""
        return self.path / self._model_name if self.is_folder else self.path

    def require_writable(self, inputs: Iterable[Path]) -> None:
        """Raise now what `write` would raise later. This leaves nothing behind."""
        atomic.require_writable(self._targets(), self._protected(inputs), make_parents=True)

    def write(
        self,
        model: ir.Model,
        *,
        external: bool,
        inputs: Iterable[Path],
        labels: Sequence[str] | None = None,
        config: Mapping[str, Any] = {},
    ) -> list[Path]:
        """Write everything or nothing, and return the files, the model first.

        `labels` name a new head's classes, and `config` has further changes for a folder's config.json.
        """
        record = self.record or DataRecord.of(model, self.companions)
        if labels and record.labels != list(labels):  # They were those of the head that has gone.
            record = replace(record, labels=None)
        if not labels and record.labels and record.labels != self.companions.labels:
            labels = record.labels
        record.store_in(model)
        model.metadata_props.pop(ownership.FILES_KEY, None)  # It would describe the source's folder.
        with atomic.staged(self._targets(), inputs=self._protected(inputs), make_parents=True) as drafts:
            write_model(model, drafts[self.file], external=external)
            if self.is_folder:
                self._complete_folder(drafts, model, labels, config)
            written = [target for target, draft in drafts.items() if draft.exists()]
        atomic.remove_if_empty({target.parent for target in drafts})
        return written

    @property
    def _model_name(self) -> str:
        return Path(os.path.relpath(self.location.file, self.location.root)).as_posix()

    @property
    def _data_file(self) -> Path:
        """Named as the source's is, or else as is usual in its layout."""
        usual = ("_data", ".data") if self._suits_transformers_js else (".data", "_data")
        used = (ending for ending in usual if os.path.exists(f"{self.location.file}{ending}"))
        return self.file.with_name(self.file.name + next(used, usual[0]))

    @property
    def _suits_transformers_js(self) -> bool:
        return self._model_name.startswith("onnx/")

    def _protected(self, inputs: Iterable[Path]) -> list[Path]:
        return [self.location.file, *self.companions.files, *inputs]

    def _targets(self) -> list[Path]:
        """Every file that may be written or removed. Models come first, so that they leave first."""
        targets = [self.file, data_path(self.file)]
        _refuse_hub_cache(self.file)
        if self.is_folder:
            if self.path.resolve() in (self.location.root.resolve(), self.location.file.parent.resolve()):
                raise AutodiffError(
                    f"Writing '{self.path}' would overwrite the input '{self.location.name}'. "
                    "Name another folder."
                )
            self._configs()  # They must be readable.
            replaced = ownership.replaced_files(self.path, self._model_name, self.companions.layout)
            names = *replaced, CONFIG, *self.companions.layout
            targets += [self._data_file, *(self.path / name for name in names)]
        return sorted(dict.fromkeys(targets), key=lambda path: path != self.file and path.suffix != ".onnx")

    def _configs(self) -> dict[str, dict[str, Any]]:
        """The config.json at the root, the one beside the model, or both."""
        names = CONFIG, Path(self._model_name).with_name(CONFIG).as_posix()
        return {x: layout.read_json(path) for x, path in self.companions.layout.items() if x in names}

    def _complete_folder(
        self,
        drafts: Mapping[Path, Path],
        model: ir.Model,
        labels: Sequence[str] | None,
        further: Mapping[str, Any],
    ) -> None:
        data = drafts[self._data_file]
        if (written := data_path(drafts[self.file])).exists() and written != data:
            _rename_data(drafts[self.file], data)
        for name, source in self.companions.layout.items():
            drafts[self.path / name].write_bytes(layout.read_file(source))
        for name, config in (self._configs() or {CONFIG: {}}).items():
            changes = config_edits.label_changes(config, labels, model) if labels else {}
            if self._suits_transformers_js and (config or changes):
                is_fetched = data.exists() and data.name.endswith("_data")
                changes |= config_edits.data_changes(config, self.file.name, int(is_fetched))
            if (tuned := {**config, **changes, **further}) != config:
                drafts[self.path / name].write_text(json.dumps(tuned, indent=2) + "\n")
        names = [target.relative_to(self.path).as_posix() for target, x in drafts.items() if x.exists()]
        ownership.record_files(drafts[self.file], sorted(names))


def _rename_data(model: Path, data: Path) -> None:
    data_path(model).rename(data)
    proto = onnx.load_model_from_string(model.read_bytes())
    for tensor in Parts.of(proto).tensors:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = data.name
    model.write_bytes(proto.SerializeToString(deterministic=True))


def _refuse_hub_cache(target: Path) -> None:
    for folder in (Path(os.path.realpath(target.parent)) / target.name).parents:
        if folder.name.startswith("models--") and (folder / "snapshots").is_dir():
            raise AutodiffError(
                f"Cannot write '{target}': it lies in the hub's cache, where it would pass for the "
                "published model. Write elsewhere."
            )
