"""onnxruntime's Attention and MultiHeadAttention."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition
from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.nn import attention_ops

_MASK_FILTER = -10000.0


@decomposition("com.microsoft::Attention")
def projecting_attention(
    op: Builder,
    node: ir.Node,
    x: Expr,
    weights: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    past: Expr | None = None,
    attention_bias: Expr | None = None,
    past_length: Expr | None = None,  # It serves only a shared buffer.
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Expr | None]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("do_rotary and past_present_share_buffer are not covered; export without them")
    sizes: Sequence[Dim] = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    projected = attention_ops.split_last(attention_ops.plus(x @ weights, bias), sizes)
    query, key, value = (attention_ops.split_heads(part, num_heads) for part in projected)
    if past is not None:
        key, value = attention_ops.with_past(past.take(0), key), attention_ops.with_past(past.take(1), value)
    offset = 0 if past is None else past.shape[3]
    masking = _masking(query, key, mask, mask_filter_value, offset if unidirectional else None)
    y = _attended(query, key, value, attention_ops.total(attention_bias, masking), scale)
    return [y, op.concat([key.unsqueeze(0), value.unsqueeze(0)]) if len(node.outputs) > 1 else None]


@decomposition("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    op: Builder,
    node: ir.Node,
    query: Expr,
    key: Expr | None = None,
    value: Expr | None = None,
    bias: Expr | None = None,
    mask: Expr | None = None,
    attention_bias: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    past_length: Expr | None = None,
    beams: Expr | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _MASK_FILTER,
) -> list[Expr]:
    if key is None or value is None:
        raise Unsupported("packed inputs are not covered; export it with separate queries, keys and values")
    if beams is not None or (past_key is not None and past_length is not None):
        raise Unsupported(
            "past_sequence_length and cache_indirection are not covered; export it without a shared buffer"
        )
    if past_key is not None and sum(bool(output.name) for output in node.outputs[1:3]) < 2:
        # The kernel joins old and new entries in these outputs, and without them reads past its buffers.
        raise Unsupported(
            "onnxruntime misreads a past without present_key and present_value; add those outputs"
        )
    hidden = query.shape[2]
    biases = (
        [None] * 3
        if bias is None
        else attention_ops.split_last(bias, [hidden, hidden, bias.shape[0] - 2 * hidden])
    )
    # Keys and values of rank 4 come from a cache, and already have their bias.
    query, key, value = (
        x if x.rank == 4 else attention_ops.split_heads(attention_ops.plus(x, term), num_heads)
        for x, term in zip((query, key, value), biases, strict=True)
    )
    key, value = attention_ops.with_past(past_key, key), attention_ops.with_past(past_value, value)
    offset = 0 if past_key is None else past_key.shape[2]
    masking = _masking(query, key, mask, mask_filter_value, offset if unidirectional else None)
    return [_attended(query, key, value, attention_ops.total(attention_bias, masking), scale), key, value]


def _attended(query: Expr, key: Expr, value: Expr, bias: Expr | None, scale: float) -> Expr:
    weights = query.op.Softmax(
        attention_ops.plus(attention_ops.scores_of(query, key, scale or None), bias), axis=-1
    )
    return attention_ops.merge_heads(attention_ops.grouped_product(weights, value))


def _masking(
    query: Expr, key: Expr, mask: Expr | None, fill: float, causal_offset: Dim | None
) -> Expr | None:
    """Return the additive mask: `fill` for padding, and the lowest finite number for the future."""
    op, (batch, _, length, _) = query.op, query.shape
    keys, lowest = op.arange(key.shape[2]), float(query.dtype.min)
    fill = max(fill, lowest)
    padding = None if mask is None else attention_ops.penalty(_unpadded(mask, keys, batch), query.dtype, fill)
    if causal_offset is None:
        return padding
    queries = attention_ops.query_positions(op, length, causal_offset)
    # The kernel lets the last query see every key, even where there are more keys than queries.
    visible = (keys <= queries) | queries.equals(causal_offset + length - 1)
    return op.where(visible, op.constant(0, query.dtype) if padding is None else padding, lowest)


def _unpadded(mask: Expr, keys: Expr, batch: Dim) -> list[Expr]:
    """Return the conditions under which a key is no padding.

    A mask has an entry for each key, or lists the examples' ends and perhaps then their starts.
    """
    op = mask.op
    if mask.rank == 2:
        # The kernel ignores a single column, which would shift all of a row's scores alike.
        return [(mask.unsqueeze([1, 2]) > 0) | op.Equal(op.tensor(mask.shape[1]), 1)]
    if mask.rank == 3:
        return [mask.unsqueeze(1) > 0]
    if mask.rank != 1:
        raise Unsupported(f"a mask of rank {mask.rank} is not covered; export it with one of rank 1, 2 or 3")
    bounds, count = mask.cast(INT64), mask.shape[0]
    before_end = keys < attention_ops.per_example(bounds.slice(0, 0, batch))
    if op.size_of(count) == op.size_of(batch):
        return [before_end]
    has_starts = op.Equal(count, 2 * batch).cast(INT64)
    return [before_end, keys >= attention_ops.per_example(bounds.slice(0, -batch) * has_starts)]
