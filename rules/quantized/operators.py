"""Quantized operators, as the real arithmetic that they approximate. An integer's gradient is float32.

Where an operator rounds, the gradient is that of a straight-through estimator.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import FLOAT, INT32, Builder, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.common.surrogates import STRAIGHT_THROUGH, surrogate
from onnx_autodiff.rules.quantized.affine import as_codes, dequantize, quantize

# The axes along which the operands of a matrix product may have parameters.
ROWS, COLUMNS = -2, -1


def always(_: ir.Node) -> bool:
    return True


@surrogate("QuantizeLinear", "com.microsoft::QuantizeLinear", rounds=always)
def quantize_linear(
    op: Builder,
    node: ir.Node,
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Expr:
    dtype = ir.DataType(output_dtype or ir.DataType.UINT8) if zero_point is None else zero_point.dtype
    return quantize(x, scale, zero_point, dtype, axis, block_size)


@surrogate("DequantizeLinear", "com.microsoft::DequantizeLinear")
def dequantize_linear(
    op: Builder,
    node: ir.Node,
    x: Expr,
    scale: Expr,
    zero_point: Expr | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Expr:
    return dequantize(x, scale, zero_point, axis, block_size).cast(ir.DataType(output_dtype or scale.dtype))


@vjp("DynamicQuantizeLinear", constant_outputs={1})
def dynamic_quantize_linear(s: Site, g: Expr, x: Expr) -> Grads:
    # The range is made to fit, so nothing saturates.
    s.context.warn(STRAIGHT_THROUGH, s.node)
    yield x, g / s.output(1)


@surrogate("MatMulInteger")
def matmul_integer(
    op: Builder, node: ir.Node, a: Expr, b: Expr, a_zero: Expr | None = None, b_zero: Expr | None = None
) -> Expr:
    return as_codes(dequantize(a, None, a_zero, ROWS) @ dequantize(b, None, b_zero, COLUMNS), INT32)


@surrogate("ConvInteger")
def conv_integer(
    op: Builder,
    node: ir.Node,
    x: Expr,
    w: Expr,
    x_zero: Expr | None = None,
    w_zero: Expr | None = None,
    **layout: Any,
) -> Expr:
    return as_codes(op.Conv(dequantize(x, None, x_zero), dequantize(w, None, w_zero, 0), **layout), INT32)


@surrogate("QLinearMatMul", rounds=always)
def qlinear_matmul(op: Builder, node: ir.Node, *inputs: Expr) -> Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    product = dequantize(a, a_scale, a_zero, ROWS) @ dequantize(b, b_scale, b_zero, COLUMNS)
    return quantize(product, y_scale, y_zero, y_zero.dtype, ROWS)


@surrogate("QLinearConv", rounds=always)
def qlinear_conv(op: Builder, node: ir.Node, *inputs: Expr, **layout: Any) -> Expr:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    shift = dequantize(bias[0], x_scale * w_scale, axis=0) if bias else None
    y = op.Conv(dequantize(x, x_scale, x_zero), dequantize(w, w_scale, w_zero, 0), shift, **layout)
    return quantize(y, y_scale, y_zero, y_zero.dtype)


@surrogate("com.microsoft::QGemm", rounds=lambda node: any(node.inputs[7:]))
def qgemm(
    op: Builder,
    node: ir.Node,
    a: Expr,
    a_scale: Expr,
    a_zero: Expr,
    b: Expr,
    b_scale: Expr,
    b_zero: Expr,
    c: Expr | None = None,
    y_scale: Expr | None = None,
    y_zero: Expr | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Expr:
    left, right = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero, 1 - transB)
    shift = None if c is None else c.cast(FLOAT) * (a_scale * b_scale)
    y = op.Gemm(left, right, shift, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None else quantize(y, y_scale, y_zero, (a if y_zero is None else y_zero).dtype)


@surrogate("com.microsoft::DynamicQuantizeMatMul", rounds=always)
def dynamic_quantize_matmul(
    op: Builder,
    node: ir.Node,
    a: Expr,
    b: Expr,
    b_scale: Expr,
    b_zero: Expr | None = None,
    bias: Expr | None = None,
) -> Expr:
    return _biased(a @ dequantize(b, b_scale, b_zero, COLUMNS), bias)


@surrogate("com.microsoft::MatMulIntegerToFloat")
def matmul_integer_to_float(
    op: Builder,
    node: ir.Node,
    a: Expr,
    b: Expr,
    a_scale: Expr,
    b_scale: Expr,
    a_zero: Expr | None = None,
    b_zero: Expr | None = None,
    bias: Expr | None = None,
) -> Expr:
    if bias is not None and any(isinstance(size, int) and size > 1 for size in a_scale.facts.shape or ()):
        raise Unsupported(
            "with a scale for each row, onnxruntime scales the bias too; add the bias afterwards"
        )
    product = dequantize(a, a_scale, a_zero, ROWS) @ dequantize(b, b_scale, b_zero, COLUMNS)
    return _biased(product.cast(a_scale.dtype), bias)


def _biased(y: Expr, bias: Expr | None) -> Expr:
    return y if bias is None else y + bias
