"""onnxruntime's GroupQueryAttention, whose cache is a buffer that each example fills to its own length."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.expr import INT64, Dim, Expr, Operand
from onnx_autodiff.compiler.registry import decomposition
from onnx_autodiff.rules import heads
from onnx_autodiff.rules.rotary import rotated


@decomposition("com.microsoft::GroupQueryAttention")
def group_query_attention(
    op: Builder,
    node: ir.Node,
    query: Expr,
    key: Expr | None,
    value: Expr | None,
    past_key: Expr | None,
    past_value: Expr | None,
    last_positions: Expr,
    longest: Expr,
    cos: Expr | None = None,
    sin: Expr | None = None,
    positions: Expr | None = None,
    bias: Expr | None = None,
    sinks: Expr | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Expr]:
    if sliding_window_cache or {k_quant_type, v_quant_type} != {"NONE"}:
        raise Unsupported("sliding and quantized caches are not covered; export it with a plain cache")
    query, key, value = _by_head(query, key, value, num_heads, kv_num_heads)
    count, lengths = query.shape[2], heads.per_example(last_positions) + 1
    most: Dim = longest.ints[0] if longest.ints else longest.cast(INT64).reshape([])
    queries = heads.query_positions(op, count, _starts(lengths, count))
    if do_rotary:
        if cos is None or sin is None:
            raise Unsupported("do_rotary needs cos_cache and sin_cache")
        rows = queries.squeeze(3) if positions is None else _given_rows(positions, count, most)
        turn = cos.take(rows), sin.take(rows), 2 * cos.shape[1], rotary_interleaved
        query, key = rotated(query, *turn), rotated(key, *turn)

    width = most if past_key is None else op.maximum(most, past_key.shape[2])
    key, value = _cached(past_key, key, lengths, width), _cached(past_value, value, lengths, width)
    scores = heads.capped(heads.scores_of(query, key, scale or None), softcap)
    scores = scores if bias is None else scores + _widened(bias, width)

    masking, alive = _masking(op.arange(width), queries, lengths, causal, local_window_size, query.dtype)
    if sinks is None and smooth_softmax == 1:
        sinks = op.full([1], 0, query.dtype)
    context = heads.grouped_product(_softmax(heads.plus(scores, masking), sinks), value)
    return [heads.merge_heads(context * alive), key, value]


def _starts(lengths: Expr, count: Dim) -> Expr:
    """A first prompt is padded on the right, so it can be longer than an example's length."""
    return lengths.op.Max(lengths - count, 0)


def _masking(
    keys: Expr, queries: Expr, lengths: Expr, causal: int, window: int, dtype: ir.DataType
) -> tuple[Expr | None, Operand]:
    """The window of a padding token can hold no key at all."""
    visible = [keys < lengths]
    if causal:
        visible.append(keys <= queries)
    if window >= 0:
        visible.append(keys > queries - window)
    bias = heads.penalty(visible, dtype)
    return heads.revived(bias) if bias is not None and window >= 0 else (bias, 1)


def _given_rows(positions: Expr, count: Dim, longest: Dim) -> Expr:
    """In a first prompt, the kernel counts on from the very first position and reads no other."""
    op = positions.op
    counted = op.arange(count) + positions.take(0).take(0)
    return op.where(op.Equal(count, longest), counted, positions).unsqueeze(1)


def _by_head(query: Expr, key: Expr | None, value: Expr | None, count: int, shared: int) -> list[Expr]:
    """Without keys and values, the query holds all three."""
    if key is None or value is None:
        size = query.shape[2] // (count + 2 * shared)
        query, key, value = heads.split_last(query, [count * size, shared * size, shared * size])
    return [heads.split_heads(query, count), heads.split_heads(key, shared), heads.split_heads(value, shared)]


def _cached(past: Expr | None, new: Expr, lengths: Expr, width: Dim) -> Expr:
    """For each example, its past, the new entries, and zeros up to `width`."""
    op, (batch, groups, count, size) = new.op, new.shape
    if past is None and op.size_of(width) == op.size_of(count):
        return new
    starts = _starts(lengths, count)
    if past is None:
        kept = op.full([batch, groups, width, size], 0, new.dtype)
    else:
        # The unused part of a buffer can hold anything, NaN included.
        kept = op.where(op.arange(width).unsqueeze(1) < starts, _widened(past, width, axis=2), 0)
    return op.ScatterElements(kept, heads.query_positions(op, count, starts).expand_as(new), new, axis=2)


def _widened(x: Expr, width: Dim, axis: int = 3) -> Expr:
    missing = width - x.shape[axis]
    return x if x.op.size_of(missing) == 0 else x.op.Pad(x, [0, missing], None, [axis])


def _softmax(scores: Expr, sinks: Expr | None) -> Expr:
    """A sink is one more score for each head, whose weight is dropped."""
    op = scores.op
    if sinks is None:
        return op.Softmax(scores, axis=-1)
    column = sinks.reshape([-1, 1, 1]).expand([*scores.shape[:3], 1])
    return op.Softmax(op.concat([column, scores], 3), axis=-1).slice(3, 1)
