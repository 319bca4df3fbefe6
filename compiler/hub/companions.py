"""The files that say what a model is and how its inputs are prepared. They are read, and never run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub import layout
from onnx_autodiff.compiler.hub.layout import CONFIG
from onnx_autodiff.compiler.hub.location import Location
from onnx_autodiff.compiler.hub.model_types import ties_by_default
from onnx_autodiff.compiler.hub.repository import Repository, hub_address
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.options import Options

Pooling = Literal["mean", "first", "last"]

# sentence-transformers has a key for each mode, or in later versions the one key `pooling_mode`.
_POOLINGS: dict[str, Pooling] = {"mean_tokens": "mean", "cls_token": "first", "lasttoken": "last"}
_POOLINGS |= {"mean": "mean", "cls": "first"}


@dataclass(frozen=True)
class Companions:
    folder: Path  # Where they were looked for, for messages.
    by_name: Mapping[str, Path] = field(default_factory=dict)  # The file that counts for each name.
    layout: Mapping[str, Path] = field(default_factory=dict)  # Every file, by its path below the root.

    @property
    def files(self) -> list[Path]:
        return list(self.layout.values())

    def path(self, name: str) -> Path | None:
        return self.by_name.get(name)

    def json(self, name: str) -> dict[str, Any]:
        """The content of a JSON file, which is empty if there is none."""
        return layout.read_json(self.by_name[name]) if name in self.by_name else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json(CONFIG)

    @property
    def labels(self) -> list[str] | None:
        """The names of `id2label`, in the order of the model's classes."""
        if not (names := self.config.get("id2label")):
            return None
        if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
            raise layout.damaged(
                self.by_name[CONFIG], "its id2label does not name the classes 0, 1, 2 in full"
            )
        return [str(names[str(index)]) for index in range(len(names))]

    @property
    def ties_embeddings(self) -> bool:
        """Whether transformers would make the embedding table and the output layer one weight."""
        for config in self.config, self.config.get("text_config"):
            if (stated := layout.nested(config, "tie_word_embeddings")) is not None:
                return bool(stated)
        return ties_by_default(self.config.get("model_type"))

    @property
    def pooling(self) -> Pooling | None:
        """How sentence-transformers makes one vector of a text's tokens, if its files are there."""
        name = next((name for name in self.by_name if name.endswith(f"_Pooling/{CONFIG}")), None)
        if name is None:
            return None
        config = self.json(name)
        flagged = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
        stated = config.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flagged]
        modes = list(map(str, stated if isinstance(stated, list) else [stated]))
        if len(modes) != 1 or modes[0] not in _POOLINGS:
            raise AutodiffError(
                f"'{self.by_name[name]}' pools by {quoted(modes) or 'no mode'}, which is not supported. "
                "Choose one with pool=mean, pool=first or pool=last."
            )
        return _POOLINGS[modes[0]]


def find_companions(
    location: Location, processor: str | os.PathLike[str] | None = None, *, quiet: bool = False
) -> Companions:
    """Collect the companions beside the model's file, and at the root of its layout.

    Each group of files that `processor` has replaces the model's own, so two tokenizers are never mixed.
    A model's folder keeps its own configuration, though: that names its labels.
    """
    other = None if processor is None else _processor_folder(processor, quiet)
    beside = "".join(f"{part}/" for part in Path(os.path.relpath(location.file, location.root)).parts[:-1])
    by_name: dict[str, Path] = {}
    by_place: dict[str, Path] = {}
    for group in layout.CONFIGS, layout.TOKENIZER, layout.PREPROCESSOR, layout.SENTENCE_TRANSFORMERS:
        above, near = layout.files_in(location.root, group), layout.files_in(location.file.parent, group)
        is_kept = group is layout.CONFIGS and location.is_folder and bool(above or near)
        if other is not None and not is_kept and (theirs := layout.files_in(other, group)):
            above, near = theirs, {}
        by_name |= above | near
        by_place |= above | {beside + name: path for name, path in near.items()}
    return Companions(other or location.root, by_name, by_place)


def _processor_folder(processor: str | os.PathLike[str], quiet: bool) -> Path:
    if address := hub_address(processor):
        repository = Repository(address, quiet=quiet)
        names = layout.companions_among(repository.files, repository.path)
        if paths := [repository.fetch(name) for name in names]:
            return paths[0].parents[names[0].count("/") - len(repository.path.parts)]
        repository.require_online()
    elif not os.path.isdir(processor):
        raise AutodiffError(f"--processor '{processor}' is not a folder. Name one, or hf://OWNER/REPO.")
    elif layout.files_in(Path(processor), layout.COMPANIONS):
        return Path(processor)
    raise AutodiffError(
        f"--processor '{address or processor}' has no tokenizer.json, preprocessor_config.json or "
        "config.json. Name the place that has the model's."
    )


def with_tied_embeddings(options: Options, location: Location) -> Options:
    """Return `options` with the `tie_word_embeddings` of a folder or hf://. A plain file needs `--tie`."""
    is_tied = location.is_folder and find_companions(location).ties_embeddings
    return replace(options, tie_embeddings=True) if is_tied else options
