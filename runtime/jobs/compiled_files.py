"""The files that one compile writes."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import safetensors.numpy

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.atomic import staged
from onnx_autodiff.compiler.files.depfile import make_rule
from onnx_autodiff.compiler.files.save import data_path, write_model
from onnx_autodiff.passes.base.compiled import Compiled


@dataclass(frozen=True)
class CompiledFiles:
    model: Path
    # The backward model or the update model.
    second_model: Path | None = None
    depfile: Path | None = None

    @contextlib.contextmanager
    def drafted(self, compiled: Compiled, also_read: Sequence[Path]) -> Iterator[Mapping[Path, Path]]:
        """Write the files out of sight, and publish them if the block ends well. Maps each to its draft."""
        models = [path for path in (self.model, self.second_model) if path is not None]
        if nameless := [path for path in models if not path.name]:
            raise AutodiffError(f"Cannot write '{nameless[0]}': it is a folder. Name a file.")
        defaults = {path: path.with_name(f"{path.name}.safetensors") for path in models}
        if compiled.backward_model is not None:  # Its defaults lie with those of the forward model.
            defaults.popitem()
        targets = [
            *models,
            *map(data_path, models),
            *defaults.values(),
            *([self.depfile] if self.depfile else []),
        ]
        read = list(dict.fromkeys([*compiled.files, *also_read]))
        with staged(targets, inputs=read) as drafts:
            for model, path in zip(compiled.models, models, strict=True):
                write_model(model, drafts[path], external=compiled.external)
                if compiled.options.weights == "inputs" and path in defaults:
                    takers = [model] if compiled.update_model is not None else compiled.models
                    _write_defaults(compiled.defaults, takers, drafts[defaults[path]])
                    # safetensors makes its files private, whatever the umask.
                    shutil.copymode(drafts[path], drafts[defaults[path]])
            if self.depfile is not None:
                drafts[self.depfile].write_bytes(make_rule(models, read))
            yield {path: draft for path, draft in drafts.items() if draft.exists()}


def _write_defaults(tensors: Mapping[str, ir.TensorProtocol], models: Sequence[ir.Model], path: Path) -> None:
    inputs = {value.name for model in models for value in model.graph.inputs}
    arrays = {name: np.asarray(x.numpy(), order="C") for name, x in tensors.items() if name in inputs}
    try:
        safetensors.numpy.save_file(arrays, path)
    except safetensors.SafetensorError as error:
        raise AutodiffError(
            f"Cannot write '{path.name}': {error}. With --weights initializers, the values stay in the model."
        ) from error
