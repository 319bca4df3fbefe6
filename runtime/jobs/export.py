"""Puts trained weights back into their model, and writes it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.hub.companions import find_companions
from onnx_autodiff.compiler.hub.destination import Destination
from onnx_autodiff.compiler.hub.location import locate
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.adapt.export import export_model
from onnx_autodiff.runtime.checkpoints.file import read_record, read_state, state_file
from onnx_autodiff.runtime.checkpoints.identity import shaped_as_saved
from onnx_autodiff.runtime.checkpoints.resume import saved_data_record
from onnx_autodiff.runtime.data.readers import array_files
from onnx_autodiff.runtime.jobs.requests import Exporting
from onnx_autodiff.runtime.step.trainer import Trainer, shaping_of


def export(request: Exporting, *, quiet: bool) -> list[Path]:
    """Return the files that were written."""
    location, state = locate(request.model, quiet=quiet), request.state
    companions = find_companions(location, request.reading.processor, quiet=quiet)
    destination = Destination.of(request.output, location, companions)
    options = replace(request.options, tie_embeddings=location.is_folder and companions.ties_embeddings)
    if isinstance(state, Trainer):
        return write_tuned(destination, replace(options, **shaping_of(state)), state.state)
    if isinstance(state, Mapping):
        return write_tuned(destination, options, state)
    if not isinstance(state, str | os.PathLike):
        raise UsageError(
            f"state is a path, a dict of arrays or a Trainer, and this is a {type(state).__name__}."
        )
    options, labels = shaped_as_saved(Path(state), options), (read_record(state) or {}).get("labels")
    destination = destination.recording(saved_data_record(state))
    return write_tuned(destination, options, read_state(state), labels, array_files(state_file(state)))


def write_tuned(
    destination: Destination,
    options: Options,
    state: Mapping[str, Array],
    labels: Sequence[str] | None = None,
    also_read: Iterable[Path] = (),
) -> list[Path]:
    """Write the tuned model, all or nothing, and return its files. `labels` name a new head's outputs."""
    source = load_model(destination.location.file)
    names = None if options.new_head is None else labels or list(map(str, range(options.new_head)))
    tuned = export_model(source, options, state)
    config = (
        {"tie_word_embeddings": False} if options.untie and destination.companions.ties_embeddings else {}
    )
    inputs = [*source.files, *also_read]
    return destination.write(tuned, external=source.external, inputs=inputs, labels=names, config=config)
