"""onnxruntime's QLinear operators: each dequantizes, applies the operator in its name, and quantizes."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Expr, prod
from onnx_autodiff.rules.common.surrogates import surrogate
from onnx_autodiff.rules.quantized.affine import dequantize, quantize
from onnx_autodiff.rules.quantized.operators import always


def _names(*op_types: str) -> list[str]:
    return [f"com.microsoft::QLinear{op_type}" for op_type in op_types]


@surrogate(*_names("Add", "Mul"), rounds=always)
def binary(
    op: Builder,
    node: ir.Node,
    a: Expr,
    a_scale: Expr,
    a_zero: Expr | None,
    b: Expr,
    b_scale: Expr,
    b_zero: Expr | None,
    y_scale: Expr,
    y_zero: Expr | None = None,
) -> Expr:
    y = op.emit(_plain(node), dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(y, y_scale, y_zero, a.dtype)


@surrogate(*_names("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"), rounds=always)
def unary(
    op: Builder,
    node: ir.Node,
    x: Expr,
    x_scale: Expr,
    x_zero: Expr | None,
    y_scale: Expr,
    y_zero: Expr | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Expr:
    real = dequantize(x, x_scale, x_zero)
    y = op.emit(_plain(node), real.move_axis(-1, 1) if channels_last else real, **attributes)
    return quantize(y.move_axis(1, -1) if channels_last else y, y_scale, y_zero, x.dtype)


@surrogate(*_names("Softmax"), rounds=always)
def softmax(
    op: Builder,
    node: ir.Node,
    x: Expr,
    x_scale: Expr,
    x_zero: Expr | None,
    y_scale: Expr,
    y_zero: Expr,
    *,
    opset: int,
    axis: int = -1,
) -> Expr:
    real = dequantize(x, x_scale, x_zero)
    if opset >= 13:
        y = op.Softmax(real, axis=axis)
    else:
        # The older Softmax takes all axes from `axis` on as one.
        y = op.Softmax(real.reshape([prod(x.shape[:axis]), prod(x.shape[axis:])])).reshape_as(x)
    return quantize(y, y_scale, y_zero, x.dtype)


@surrogate(*_names("Concat"), rounds=always)
def concat(op: Builder, node: ir.Node, y_scale: Expr, y_zero: Expr, *parts: Expr, axis: int) -> Expr:
    reals = list(map(dequantize, parts[::3], parts[1::3], parts[2::3]))
    return quantize(op.concat(reals, axis), y_scale, y_zero, y_zero.dtype)


@surrogate(*_names("Where"), rounds=always)
def where(op: Builder, node: ir.Node, condition: Expr, *inputs: Expr) -> Expr:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    y = op.Where(condition, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return quantize(y, y_scale, y_zero, y_zero.dtype)


def _plain(node: ir.Node) -> str:
    return node.op_type.removeprefix("QLinear")
