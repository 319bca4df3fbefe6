"""The numerical check: does a training model give the gradients that its manifest promises?"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import onnx

from onnx_autodiff.compiler.files.load import Model
from onnx_autodiff.runtime.check.gradcheck import Request, gradcheck
from onnx_autodiff.runtime.check.inputs.user import Inputs, read_inputs
from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.engine.child_process import Aborted, Progress, run_isolated

BASE_SECONDS = 60.0
SECONDS_A_MEGABYTE = 1.0


def check(model: Model, inputs: Inputs | None = None) -> Report:
    """Compare the gradients of a training model with finite differences, on onnxruntime.

    `model` is a ModelProto or a path. `inputs` maps names to arrays, or is the path of an .npz file;
    without it, inputs are made up. The report's `status` is "passed", "failed" or "inconclusive".
    """
    return check_files(model, inputs=inputs)


def check_files(
    model: Model,
    *,
    source: Path | None = None,
    backward: Path | None = None,
    update: Path | None = None,
    inputs: Inputs | None = None,
    each_tensor: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Check `model`, with its other half if it has one, and compare its outputs with those of `source`.

    `each_tensor` measures every gradient on its own. `progress` hears how many are done, and of how many.
    """
    given = None if inputs is None else read_inputs(inputs)
    request = Request(model, source, backward, given, each_tensor, update)
    seconds = BASE_SECONDS + SECONDS_A_MEGABYTE * _size(model) / 1e6
    # Made here, because a child that is killed cannot clean up.
    with tempfile.TemporaryDirectory(prefix="autodiff-check-") as scratch:
        try:
            return run_isolated(functools.partial(gradcheck, request, Path(scratch)), seconds, progress)
        except Aborted as error:
            return Report("inconclusive", f"The check did not finish: {error}.")


def _size(model: Model) -> int:
    if isinstance(model, onnx.ModelProto):
        return sum(tensor.ByteSize() for tensor in model.graph.initializer)
    total = 0
    for suffix in "", ".data", ".safetensors":
        with contextlib.suppress(OSError, TypeError, ValueError):  # The loader explains a bad path.
            total += os.path.getsize(os.fspath(model) + suffix)
    return total
