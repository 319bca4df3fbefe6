"""Between quantized integers and the real numbers that they stand for."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.quantized import mark
from onnx_autodiff.compiler.build.expr import FLOAT, Expr


def dequantize(
    x: Expr, scale: Expr | None, zero_point: Expr | None = None, axis: int = 1, block_size: int = 0
) -> Expr:
    """Return `(x - zero_point) * scale` in float32.

    Parameters are per tensor, along `axis`, or per block of it.
    """
    real = x.cast(FLOAT)
    if zero_point is not None:
        real = real - _aligned(zero_point, x, axis, block_size)
    return (real if scale is None else real * _aligned(scale, x, axis, block_size)).shaped_as(x)


def quantize(
    x: Expr, scale: Expr, zero_point: Expr | None, dtype: ir.DataType, axis: int = 1, block_size: int = 0
) -> Expr:
    """Return `x` quantized without rounding, for the straight-through estimator.

    Only its type, shape and derivative are of use.
    """
    op, steps = x.op, x.cast(FLOAT) / _aligned(scale, x, axis, block_size)
    if zero_point is not None:
        steps = steps + _aligned(zero_point, x, axis, block_size)
    # What rounds to the first or the last integer is inside the range.
    margin = 0.5 if dtype.is_integer() else 0
    return as_codes(op.Clip(steps.shaped_as(x), float(dtype.min) - margin, float(dtype.max) + margin), dtype)


def as_codes(x: Expr, dtype: ir.DataType) -> Expr:
    """Return `x` cast to a quantized type, through which its gradient still passes."""
    value = x.cast(dtype).value
    mark(value)
    return x.op.wrap(value)


def _aligned(parameter: Expr, x: Expr, axis: int, block_size: int) -> Expr:
    """Return a scale or a zero point as float32 that broadcasts against `x`."""
    real = parameter.cast(FLOAT)
    if real.facts.shape in ((), (1,)):
        return real.reshape([])
    if block_size:
        return real.take(x.op.arange(x.shape[axis]) // block_size, axis)
    if real.rank > 1:
        return real
    following = -1 - axis if axis < 0 else x.rank - 1 - axis
    # A vector's only scale may come as a vector of unknown length, with an axis that it does not have.
    return real.unsqueeze(range(1, following + 1))
