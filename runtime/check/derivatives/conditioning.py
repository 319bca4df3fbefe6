"""Where a right gradient formula still gives a poor number in float32, or none at all."""

from __future__ import annotations

import re
from collections.abc import Iterable

import numpy as np

from onnx_autodiff.runtime.check.derivatives.differences import Tangents
from onnx_autodiff.runtime.check.tape.kernels import Operands
from onnx_autodiff.runtime.check.tape.recording import Slot, Step, Tape
from onnx_autodiff.runtime.check.tape.values import Array, is_float, norm, tensors

_SATURATING = re.compile("Celu|Elu|Erf|Gelu|LogSoftmax|Mish|Selu|Sigmoid|Softmax|Softplus|Tanh")
_NORMALIZING = re.compile("Div|.*Normalization|.*Attention")


def rounding_scale(name: str, operands: Operands, tangents: Tangents, y: Array, dy: Array) -> Array:
    """Return the size of the terms that make up a node's tangent `dy`, before they cancel."""
    scale = np.abs(dy)
    if _SATURATING.fullmatch(name):  # A slope such as 1 - y * y is right to a fixed number of places.
        scale = np.maximum(scale, np.abs(tangents[0]))
    elif _NORMALIZING.fullmatch(name):  # Over one or two elements, all but rounding cancels.
        pairs = zip(operands[:2], tangents[:2], strict=True)
        speeds = [norm(dx) / size for x, dx in pairs if dx is not None and (size := norm(x)) > 0]
        scale = np.maximum(scale, np.abs(y) * max(speeds, default=0))
    return np.asarray(scale)


def infinite_slopes(name: str, x: Array, y: Array) -> Array | None:
    """Return where a finite result may have an infinite slope.

    A gradient that is finite there takes it for 0.
    """
    if name in ("Pow", "Sqrt"):
        return np.asarray(y == 0)
    return np.asarray(np.abs(x) == 1) if name in ("Acos", "Acosh", "Asin") else None


def has_singularity(tape: Tape, steps: Iterable[Step], start: Iterable[Slot]) -> bool:
    """Return whether a tangent from `start` meets an infinite or undefined slope, or an overflow."""
    moving = set(start)
    for step in steps:
        if not moving.isdisjoint(step.inputs):
            if _is_singular(step, tape, moving):
                return True
            moving.update(step.outputs)
    return False


def _is_singular(step: Step, tape: Tape, moving: set[Slot]) -> bool:
    x, y = tape.values[step.inputs[0]], tape.values[step.outputs[0]]
    if (singular := infinite_slopes(step.kernel.name, x, y)) is not None and singular.any():
        return True
    if step.kernel.name == "Pow" and step.inputs[1] in moving and (x < 0).any():
        return True
    return is_float(y) and any(np.isinf(np.square(array)).any() for array in tensors(y))
