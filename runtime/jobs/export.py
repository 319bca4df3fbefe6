"""Puts trained weights back into their model, and writes it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.hub.companions import find_companions
from onnx_autodiff.compiler.hub.destination import Destination
from onnx_autodiff.compiler.hub.location import locate
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.adapt.export import export_model
from onnx_autodiff.passes.adapt.merging import MergeError
from onnx_autodiff.passes.adapt.peft_files import peft_files
from onnx_autodiff.runtime.checkpoints.file import read_record, read_state, state_file
from onnx_autodiff.runtime.checkpoints.identity import shaped_as_saved
from onnx_autodiff.runtime.checkpoints.resume import saved_data_record
from onnx_autodiff.runtime.data.readers import array_files
from onnx_autodiff.runtime.jobs.adapter_files import AdapterFiles
from onnx_autodiff.runtime.jobs.requests import Exporting
from onnx_autodiff.runtime.step.trainer import Trainer, shaping_of


@dataclass(frozen=True)
class Exported:
    files: list[Path]
    merge_error: MergeError | None


@dataclass(frozen=True)
class Delivery:
    """Where trained weights go, and in which form."""

    destination: Destination
    save_adapter: Path | None
    merge: bool

    def require_writable(self, options: Options, inputs: Sequence[Path]) -> None:
        self.destination.require_writable(inputs)
        if self.save_adapter is not None:
            AdapterFiles(self.save_adapter).require_writable(options, inputs)

    def write(
        self,
        options: Options,
        state: Mapping[str, Array],
        labels: Sequence[str] | None = None,
        also_read: Iterable[Path] = (),
    ) -> Exported:
        """Write the tuned model, and then any adapter. `labels` name a new head's outputs."""
        destination, errors = self.destination, list[MergeError]()
        source = load_model(destination.location.file)
        inputs = [*source.files, *also_read, *(peft_files(options.adapter) if options.adapter else ())]
        self.require_writable(options, inputs)
        names = None if options.new_head is None else labels or list(map(str, range(options.new_head)))
        tuned = export_model(source, options, state, errors.append if self.merge else None)
        is_untied = options.untie and destination.companions.ties_embeddings
        config = {"tie_word_embeddings": False} if is_untied else {}
        files = destination.write(tuned, external=source.external, inputs=inputs, labels=names, config=config)
        if self.save_adapter is not None:
            fresh, name = load_model(destination.location.file), destination.location.name
            files += AdapterFiles(self.save_adapter).write(fresh, options, state, inputs, name)
        return Exported(files, next(iter(errors), None))


def export(request: Exporting, *, quiet: bool) -> Exported:
    location, state = locate(request.model, quiet=quiet), request.state
    companions = find_companions(location, request.reading.processor, quiet=quiet)
    destination = Destination.of(request.output, location, companions)
    delivery = Delivery(destination, request.save_adapter, request.merge)
    options = replace(request.options, tie_embeddings=location.is_folder and companions.ties_embeddings)
    if isinstance(state, Trainer):
        return delivery.write(replace(options, **shaping_of(state)), state.state)
    if state is None or isinstance(state, Mapping):
        return delivery.write(options, state or {})
    if not isinstance(state, str | os.PathLike):
        raise UsageError(
            f"state is a path, a dict of arrays or a Trainer, and this is a {type(state).__name__}."
        )
    options, labels = shaped_as_saved(Path(state), options), (read_record(state) or {}).get("labels")
    delivery = replace(delivery, destination=destination.recording(saved_data_record(state)))
    return delivery.write(options, read_state(state), labels, array_files(state_file(state)))
