"""Compares the gradients of a float16 model, as it is written, with those of its verified float32 copy."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import numpy as np

from onnx_autodiff.runtime.check import points
from onnx_autodiff.runtime.check.points import Point
from onnx_autodiff.runtime.check.report import TensorResult
from onnx_autodiff.runtime.check.tape.values import Array, Values, each, is_finite, norm
from onnx_autodiff.runtime.check.under_test import ModelUnderTest
from onnx_autodiff.runtime.engine.ort import RunError

TOLERANCE = 0.02  # Of one gradient's norm: forty roundings of float16, all the same way.
_NOISE_MARGIN = 4  # Two ways of rounding the same model differ from float32 by unequal amounts.
_TOO_LOOSE = 0.5
_NEARBY_POINTS = 3
_SCALE_DIVISOR = 64.0
_SCALES = 3

_OVERFLOWS = TensorResult("undecided", reason="in float16 it overflows at these inputs")
_SWAMPED = TensorResult("unchecked", reason="right in float32, but lost in float16's rounding")


def objections(
    tested: ModelUnderTest, point: Point, seeds: Values, verified: Collection[str], *, own_seeds: bool
) -> dict[str, TensorResult]:
    """Return a result for each float16 gradient that is not finite, or is `verified` in float32 and differs.

    `own_seeds` are the check's, and may be scaled down.
    """
    found = _compare(tested, point.feeds | seeds, verified, own_seeds)
    # Rounding may put a Relu or a maximum on its other side, but not at several points in a row.
    for variant in range(_NEARBY_POINTS):
        doubtful = [name for name, result in found.items() if result.verdict == "failed" and result.error]
        if not doubtful:
            break
        with contextlib.suppress(RunError):
            feeds = points.nudged(tested, point, tested.gradient_names, variant) | seeds
            again = _compare(tested, feeds, doubtful, own_seeds)
            found = {name: result for name, result in found.items() if name not in doubtful}
            found |= {name: again[name] for name in doubtful if name in again}
    return found


def _compare(
    tested: ModelUnderTest, feeds: Values, verified: Collection[str], own_seeds: bool
) -> dict[str, TensorResult]:
    feeds, found = _without_overflow(tested, tested.rounded(feeds), own_seeds)
    names = [name for name in found if name in verified or not is_finite(found[name])]
    exact = _gradients(tested, tested.run(feeds)) if names else {}
    errors = {name: _error(found[name], exact[name]) for name in names if is_finite(exact[name])}
    if not (off := [name for name, error in errors.items() if not error <= TOLERANCE]):
        return {}
    # What rounding alone does to a gradient shows in a copy that rounds after every node.
    rounded = _gradients(tested, tested.run_rounding(feeds))
    results = {
        name: _verdict(errors[name], _error(rounded[name].astype(found[name].dtype), exact[name]))
        for name in off
    }
    return {name: result for name, result in results.items() if result is not None}


def _without_overflow(tested: ModelUnderTest, feeds: Values, own_seeds: bool) -> tuple[Values, Values]:
    """Return the feeds and the gradients, after lowering the loss scale or the check's own seeds."""
    scalable = list(tested.manifest.seeds.values()) if own_seeds else []
    scalable += [tested.loss_scale] if tested.loss_scale else []
    gradients = _gradients(tested, tested.run_in_float16(feeds))
    for _ in range(_SCALES if scalable else 0):
        if all(map(is_finite, gradients.values())):
            break
        lowered = {name: each(lambda x: x / _SCALE_DIVISOR, tested.fed(name, feeds)) for name in scalable}
        feeds = tested.rounded(feeds | lowered)
        gradients = _gradients(tested, tested.run_in_float16(feeds))
    return feeds, gradients


def _gradients(tested: ModelUnderTest, outputs: Values) -> Values:
    return {
        name: outputs[x] for name, x in tested.gradient_names.items() if isinstance(outputs[x], np.ndarray)
    }


def _error(found: Array, exact: Array) -> float:
    """Return the error as a fraction of the larger norm, or NaN if `found` is not finite."""
    found = found.astype(exact.dtype)
    size = max(norm(exact), norm(found))
    return (norm(found - exact) / size if size else 0.0) if np.isfinite(found).all() else np.nan


def _verdict(error: float, noise: float) -> TensorResult | None:
    if np.isnan(error):
        return _OVERFLOWS if np.isnan(noise) else TensorResult("failed", reason="not finite in float16")
    allowed = TOLERANCE + _NOISE_MARGIN * noise
    if error > allowed:
        return TensorResult("failed", error, f"{error:.0%} off in float16, though right in float32")
    return None if allowed < _TOO_LOOSE else _SWAMPED
