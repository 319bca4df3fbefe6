"""QAttention and QEmbedLayerNormalization: their float namesakes, on dequantized operands."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import call
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.rules.common.surrogates import surrogate
from onnx_autodiff.rules.contrib.fused_attention import projecting_attention
from onnx_autodiff.rules.contrib.fused_norm import embed_layer_norm
from onnx_autodiff.rules.quantized.affine import dequantize


@surrogate("com.microsoft::QAttention")
def quantized_attention(
    op: Builder,
    node: ir.Node,
    x: Expr,
    weights: Expr,
    bias: Expr,
    x_scale: Expr,
    weight_scale: Expr,
    mask: Expr | None = None,
    x_zero: Expr | None = None,
    weight_zero: Expr | None = None,
    past: Expr | None = None,
    **attributes: Any,
) -> Any:
    reals = dequantize(x, x_scale, x_zero), dequantize(weights, weight_scale, weight_zero)
    operands = [real.cast(bias.dtype) for real in reals]
    return call(projecting_attention, [op, node, *operands, bias, mask, past], attributes)


@surrogate("com.microsoft::QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    op: Builder, node: ir.Node, ids: Expr, segment_ids: Expr | None, *inputs: Any, epsilon: float = 1e-12
) -> list[Expr]:
    # Each group is for the words, positions, segments, and the norm's scale and shift.
    codes, mask, scales, zero_points = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    reals: list[Any] = [
        None if x is None else dequantize(x, scale.reshape([]), zero_point.reshape([]))
        for x, scale, zero_point in zip(codes, scales, zero_points, strict=True)
    ]
    return embed_layer_norm(op, node, ids, segment_ids, *[*reals, mask], epsilon=epsilon)[:2]
