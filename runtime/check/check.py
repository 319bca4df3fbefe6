"""The numerical check: does a training model give the gradients that its manifest promises?"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

from onnx_autodiff.compiler.files.load import Model
from onnx_autodiff.compiler.files.save import write_model
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.runtime.check.gradcheck import Job, Request
from onnx_autodiff.runtime.check.inputs.user import Inputs, read_inputs
from onnx_autodiff.runtime.check.modes.check import check_any_mode
from onnx_autodiff.runtime.check.modes.mixing import MixingTest
from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.check.tape.values import Values
from onnx_autodiff.runtime.check.under_test import Checked
from onnx_autodiff.runtime.engine.child_process import Aborted, Progress, run_isolated, will_fork
from onnx_autodiff.runtime.engine.ort import Libraries, custom_operators

BASE_SECONDS = 60.0
SECONDS_A_MEGABYTE = 1.0


def check(model: Model, inputs: Inputs | None = None, *, custom_ops: Libraries = None) -> Report:
    """Compare the derivatives of a compiled model with finite differences (a gradcheck), on onnxruntime.

    It runs in a child process with a time limit, and needs nothing but the training model.

    Args:
        model: A training model, as `differentiate` returns it, or the path of one.
        inputs: An array for each required input, by name, or the path of an .npz file that holds them.
            Seeds and weights may be among them. The default is synthetic inputs, the same every time.
        custom_ops: The shared libraries that hold the model's custom operators.

    Returns:
        A report. Its `status` is "passed", "failed" or "inconclusive", and its `reason` says why. `tensors`
        has the `verdict` and relative `error` of each gradient, `compared` counts those that were compared,
        and `not_compared` lists what was left out. A wrong gradient is reported, and raises nothing.

    Raises:
        AutodiffError: `model` is no training model, or `inputs` do not fit it.

    Example:
        report = check(differentiate("model.onnx", loss="mse"))
        assert report.status == "passed", report.reason
    """
    with custom_operators(custom_ops):
        return check_files(model, inputs=inputs)


def check_files(
    model: Model,
    *,
    source: Path | None = None,
    backward: Path | None = None,
    update: Path | None = None,
    inputs: Inputs | None = None,
    weights: Path | None = None,
    each_tensor: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Check `model`, with its backward or update model, and compare its outputs with those of `source`.

    `each_tensor` measures every gradient on its own. `progress` hears how many are done, and of how many.
    `weights` is the model whose float weights `--precision int8` rounded.
    """
    given = None if inputs is None else read_inputs(inputs)
    request = Request(model, source, backward, given, each_tensor, update, weights)
    return _isolated(request, _size(model), progress)


def check_compiled(compiled: Compiled, inputs: Values, as_given: Values, progress: Progress) -> Report:
    """Check the model of a training run. `as_given` are the `inputs` as the source model takes them."""
    with tempfile.TemporaryDirectory(prefix="autodiff-check-") as scratch:
        handed = functools.partial(_handed, Path(scratch))
        model, source = handed(compiled.model, "step"), compiled.files[0]
        assert model is not None
        request = Request(
            model,
            None if compiled.options.changes_outputs else source,
            inputs=inputs,
            update=handed(compiled.update_model, "update"),
            weights=source,
            job=Job(as_given, handed(compiled.shortcuts.reference, "reference")),
        )
        return _isolated(request, sum(map(os.path.getsize, compiled.files)), progress)


def refuse_mixing(compiled: Compiled, inputs: Inputs | None) -> list[str]:
    """Raise if the examples of a `--per-example` model affect each other. Return any doubt, as a warning."""
    if (examples := compiled.examples) is None:
        return []
    with tempfile.TemporaryDirectory(prefix="autodiff-check-") as folder:
        scratch, axes = Path(folder), examples.axes
        whole, single = _handed(scratch, examples.whole, "whole"), _handed(scratch, examples.single, "single")
        assert whole is not None
        assert single is not None
        given = None if inputs is None else read_inputs(inputs)
        test = MixingTest(whole, single, axes, examples.summed, examples.terms, examples.fixed, given)
        try:
            doubt = run_isolated(functools.partial(test, scratch), _seconds(sum(map(_size, compiled.files))))
        except Aborted as error:
            doubt = str(error)
    return [] if doubt is None else [f"Whether examples affect each other could not be tested: {doubt}."]


def _handed(scratch: Path, model: ir.Model | None, name: str) -> Checked | None:
    """A forked child needs no file, and reading a large graph takes seconds."""
    if model is None or will_fork():
        return model
    return write_model(model, scratch / f"{name}.onnx", external=True)[0]


def _seconds(size: int) -> float:
    return BASE_SECONDS + SECONDS_A_MEGABYTE * size / 1e6


def _isolated(request: Request, size: int, progress: Progress | None) -> Report:
    seconds = _seconds(size)
    # Made here, because a child that is killed cannot clean up.
    with tempfile.TemporaryDirectory(prefix="autodiff-check-") as scratch:
        try:
            return run_isolated(functools.partial(check_any_mode, request, Path(scratch)), seconds, progress)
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
