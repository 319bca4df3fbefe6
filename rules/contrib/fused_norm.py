"""The normalisations that onnxruntime's optimiser fuses with the sums and gates around them."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition
from onnx_autodiff.compiler.build.expr import INT32, Builder, Expr, widened
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.nn.attention_ops import plus
from onnx_autodiff.rules.nn.norm import trailing


# The optimiser puts this one in the standard domain, although onnx has no such operator.
@decomposition("SimplifiedLayerNormalization")
def simplified_layer_norm(
    op: Builder,
    node: ir.Node,
    x: Expr,
    scale: Expr,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Expr]:
    wide = widened(x)
    inverse = op.Reciprocal(op.Sqrt((wide**2).mean(trailing(x, axis), keepdims=True) + epsilon))
    return [(wide * inverse).cast(scale.dtype) * scale, inverse.cast(ir.DataType(stash_type))]


@decomposition("com.microsoft::SkipLayerNormalization")
def skip_layer_norm(
    op: Builder,
    node: ir.Node,
    x: Expr,
    skip: Expr,
    scale: Expr,
    shift: Expr | None = None,
    bias: Expr | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Expr | None]:
    total = plus(x, bias) + skip
    if any(value.name for value in node.outputs[1:3]):
        return [*op.multi("LayerNormalization", 3, total, scale, shift, epsilon=epsilon), total]
    return [op.LayerNormalization(total, scale, shift, epsilon=epsilon), None, None, total]


@decomposition("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    op: Builder,
    node: ir.Node,
    x: Expr,
    skip: Expr,
    scale: Expr,
    bias: Expr | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Expr]:
    total = plus(x, bias) + skip
    y, inverse = simplified_layer_norm(op, node, total, scale, epsilon=epsilon)
    return [y, op.zeros_like(inverse), inverse, total]


@decomposition("com.microsoft::GatedRMSNorm")
def gated_rms_norm(
    op: Builder,
    node: ir.Node,
    x: Expr,
    scale: Expr,
    gate: Expr,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Expr:
    if activation not in ("silu", "swish", "sigmoid"):
        raise Unsupported(f"its activation {activation} is not covered; use silu or sigmoid")
    size, gate = scale.shape[0], widened(gate)
    groups = widened(x).reshape([*x.shape[:-1], x.shape[-1] // size, size])
    normed = simplified_layer_norm(op, node, groups, widened(scale), epsilon=epsilon)[0].reshape_as(x)
    return (normed * (op.Sigmoid(gate) if activation == "sigmoid" else gate * op.Sigmoid(gate))).cast(x.dtype)


@decomposition("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    op: Builder,
    node: ir.Node,
    ids: Expr,
    segment_ids: Expr | None,
    words: Expr,
    position_table: Expr,
    segments: Expr | None,
    scale: Expr,
    shift: Expr,
    mask: Expr | None = None,
    positions: Expr | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Expr]:
    total = words.take(ids) + position_table.take(op.arange(ids.shape[1]) if positions is None else positions)
    if segments is not None and segment_ids is not None:
        total = total + segments.take(segment_ids)
    lengths = op.full(ids.shape[:1], 0, INT32) if mask is None else mask.equals(1).cast(INT32).sum(1)
    return [op.LayerNormalization(total, scale, shift, epsilon=epsilon), lengths, total]
