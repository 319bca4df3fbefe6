"""Between quantized integers and the real numbers that they stand for.

These use Cast and arithmetic, which onnxruntime folds for a frozen weight when it loads a model. It never
folds DequantizeLinear.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.quantized import mark
from onnx_autodiff.compiler.build.expr import FLOAT, Expr
from onnx_autodiff.compiler.errors import Unsupported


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


def dequantize_packed(
    packed: Expr, scales: Expr, zero_points: Expr | None, shape: tuple[int, int], bits: int, block_size: int
) -> Expr:
    """Return the weight of a MatMulNBits in float32. `shape` is its outputs by its inputs."""
    rows, columns = shape
    blocks = -(-columns // block_size)
    if zero_points is None:
        zero_points = packed.op.constant(2.0 ** (bits - 1))
    elif zero_points.dtype == ir.DataType.UINT8:
        zero_points = _unpacked(zero_points, rows, blocks, bits).unsqueeze(2)
    else:
        zero_points = zero_points.reshape([rows, blocks, 1])
    codes = _unpacked(packed, rows, blocks * block_size, bits).reshape([rows, blocks, block_size])
    weight = dequantize(codes, scales.reshape([rows, blocks, 1]), zero_points)
    return _first_columns(weight.reshape([rows, blocks * block_size]), columns)


def _unpacked(packed: Expr, rows: int, columns: int, bits: int) -> Expr:
    """Return each row's numbers, which fill its bytes from the lowest bit up."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"its weights have {bits} bits; quantize them to 2, 4 or 8")
    if bits == 8:
        return packed.reshape([rows, columns])
    per_byte = 8 // bits
    table = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits
    numbers = packed.op.constant(table, FLOAT).take(packed.cast(ir.DataType.INT32))
    return _first_columns(numbers.reshape([rows, -(-columns // per_byte) * per_byte]), columns)


def _first_columns(x: Expr, count: int) -> Expr:
    return x if x.shape[1] == count else x.slice(1, 0, count)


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
