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

from onnx_autodiff.cli.depfile import make_rule
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.save import data_path, write_model
from onnx_autodiff.compiler.files.staging import staged
from onnx_autodiff.passes.job import Job


@dataclass(frozen=True)
class Outputs:
    model: Path
    # The backward model or the update model.
    other_half: Path | None = None
    depfile: Path | None = None

    @contextlib.contextmanager
    def drafted(self, job: Job, also_read: Sequence[Path]) -> Iterator[Mapping[Path, Path]]:
        """Write the files out of sight, and publish them if the block ends well. Maps each to its draft."""
        models = [path for path in (self.model, self.other_half) if path is not None]
        if nameless := [path for path in models if not path.name]:
            raise AutodiffError(f"Cannot write '{nameless[0]}': it is a folder. Name a file.")
        defaults = self.model.with_name(f"{self.model.name}.safetensors")
        targets = [*models, *map(data_path, models), defaults, *([self.depfile] if self.depfile else [])]
        read = list(dict.fromkeys([*job.source.files, *also_read]))
        with staged(targets, inputs=read) as drafts:
            for model, path in zip(job.models, models, strict=True):
                write_model(model, drafts[path], external=job.source.external)
            if job.options.weights == "inputs":
                _write_defaults(job.defaults, drafts[defaults])
                # safetensors makes its files private, whatever the umask.
                shutil.copymode(drafts[self.model], drafts[defaults])
            if self.depfile is not None:
                drafts[self.depfile].write_bytes(make_rule(models, read))
            yield {path: draft for path, draft in drafts.items() if draft.exists()}


def _write_defaults(tensors: Mapping[str, ir.TensorProtocol], path: Path) -> None:
    arrays = {name: np.asarray(tensor.numpy(), order="C") for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(arrays, path)
    except safetensors.SafetensorError as error:
        raise AutodiffError(
            f"Cannot write '{path.name}': {error}. With --weights initializers, the values stay in the model."
        ) from error
