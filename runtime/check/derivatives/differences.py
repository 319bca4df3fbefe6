"""Finite differences across one nonlinear node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_autodiff.runtime.check.tape.kernels import Kernel, Operands, feeds
from onnx_autodiff.runtime.check.tape.values import Array, converted, is_float, noise
from onnx_autodiff.runtime.engine.ort import RunError

Tangents = list[Any]  # One for each operand or result: how fast it changes, or None if it does not.

BLUR = 1e-2
# Too kinked or steep for float32. The reference evaluator computes these truly in float64, and quickly.
_IN_REFERENCE = """Acos Acosh Asin Atanh Celu Elu HardSigmoid HardSwish LeakyRelu PRelu Selu Shrink Tan
    ThresholdedRelu"""
_CLASS_AXES = {"Softmax": -1, "LogSoftmax": -1, "SoftmaxCrossEntropyLoss": 1}
_NO_CHANCE = -1000  # A logit this far below the largest has the probability 0, in float64 too.


@dataclass(frozen=True)
class Stencil:
    stretch: float = 1  # Multiplies the step.
    one_sided: bool = False
    blur: np.random.Generator | None = None  # Draws the errors that stand in for rounding, magnified.

    def blurred(self, array: Array, spread: Array) -> Array:
        return array + BLUR * spread * self.blur.standard_normal(array.shape) if self.blur else array


@dataclass(frozen=True)
class _Method:
    run: Callable[[Operands], list[Any]]
    dtype: type | None  # What float operands become; None leaves them as they are.
    step: float  # No element moves by more than this fraction of its size,
    floor: float  # or, if it is smaller, of this fraction of its tensor's typical size.


def _in_float64(run: Callable[[Operands], list[Any]]) -> _Method:
    return _Method(run, np.float64, step=1e-5, floor=1e-2)


class Differences:
    """Finds the most precise way to run each kernel, and remembers it."""

    def __init__(self) -> None:
        self._methods: dict[tuple[Kernel, tuple[bool, ...]], _Method] = {}

    def __call__(self, kernel: Kernel, operands: Operands, tangents: Tangents, stencil: Stencil) -> Tangents:
        if kernel.name in _CLASS_AXES:
            axis = kernel.attributes.get("axis", _CLASS_AXES[kernel.name])
            operands = [_near_zero(operands[0], axis), *operands[1:]]
        use = kernel, tuple(tangent is None for tangent in tangents)
        if use not in self._methods:
            self._methods[use] = _best_method(kernel, operands, tangents)
        try:
            return _difference(self._methods[use], operands, tangents, stencil)
        except RunError:  # Another node shares the kernel, with operands that rule float64 out.
            return _difference(_native(kernel), operands, tangents, stencil)


def _near_zero(logits: Array, axis: int) -> Array:
    """Return logits with the same probabilities and slopes.

    Those of 1e12, or masked to -3e38, swallow any step.
    """
    shifted = logits - logits.max(axis, keepdims=True, initial=-np.inf)
    return np.asarray(np.where(np.isfinite(shifted), np.maximum(shifted, _NO_CHANCE), shifted))


def _native(kernel: Kernel) -> _Method:
    return _Method(kernel, None, step=1e-2, floor=1)


def _best_method(kernel: Kernel, operands: Operands, tangents: Tangents) -> _Method:
    if _is_precise(_in_float64(kernel), operands, tangents):
        return _in_float64(kernel)
    if kernel.name in _IN_REFERENCE.split():
        from onnx.reference import ReferenceEvaluator  # Slow to load, and seldom needed.

        evaluator = ReferenceEvaluator(
            kernel.model([converted(x, np.float64) for x in operands], sized=False)
        )
        return _in_float64(lambda moved: list(evaluator.run(None, feeds(moved))))
    return _native(kernel)


def _is_precise(method: _Method, operands: Operands, tangents: Tangents) -> bool:
    """Return whether `method` is free of noise.

    Many float64 kernels are missing, or round to float32 inside.
    """
    random = np.random.default_rng(0)
    trial = [None if tangent is None else noise(random, tangent) for tangent in tangents]
    try:
        near, far = (_difference(method, operands, trial, Stencil(stretch)) for stretch in (1, 2.7))
    except RunError:
        return False
    return all(_mostly_equal(a, b) for a, b in zip(near, far, strict=True) if a is not None)


def _mostly_equal(a: Array, b: Array) -> bool:
    """Return whether all but a few elements, which may have crossed a kink, are equal."""
    typical = np.abs(np.nan_to_num(b)).sum() / max(b.size, 1)
    unequal = np.abs(a - b) > 1e-4 * np.abs(b) + 1e-6 * typical
    return bool(unequal.sum() <= 0.05 * np.count_nonzero(b))


def _difference(method: _Method, operands: Operands, tangents: Tangents, stencil: Stencil) -> Tangents:
    if method.dtype:
        operands = [converted(value, method.dtype) for value in operands]
    moving = [(x, tangent) for x, tangent in zip(operands, tangents, strict=True) if tangent is not None]
    speed = max(_relative_speed(x, tangent, method.floor) for x, tangent in moving)
    step = np.float64(method.step * stencil.stretch / (speed or 1))
    shift = functools.partial(_shifted, operands, tangents)
    ahead, behind = method.run(shift(step)), method.run(operands if stencil.one_sided else shift(-step))
    if stencil.blur and method.dtype is None:  # In float32, a change below the result's last place is lost.
        ahead = [stencil.blurred(y, method.step * np.abs(y)) if is_float(y) else y for y in ahead]
    span = step if stencil.one_sided else 2 * step
    return [_slope(a, b, span) if is_float(a) else None for a, b in zip(ahead, behind, strict=True)]


def _relative_speed(x: Array, tangent: Array, floor: float) -> float:
    size = np.abs(x)
    typical = min(1.0, float(np.fmin(size, 1).mean())) if size.size else 1.0
    speeds = np.abs(tangent) / (size + floor * (typical or 1))
    return float(np.max(speeds, initial=0, where=np.isfinite(speeds)))


def _shifted(operands: Operands, tangents: Tangents, step: np.float64) -> list[Any]:
    return [
        x if tangent is None else np.asarray(x + step * tangent, x.dtype)
        for x, tangent in zip(operands, tangents, strict=True)
    ]


def _slope(ahead: Array, behind: Array, span: np.float64) -> Array:
    if ahead.shape != behind.shape:
        raise RunError("a small step changes the shape of a tensor")
    return np.asarray((ahead - behind) / span)
