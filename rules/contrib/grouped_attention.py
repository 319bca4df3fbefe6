"""onnxruntime's GroupQueryAttention, whose cache is a buffer that each example fills to its own length."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition
from onnx_autodiff.compiler.build.expr import FLOAT, INT64, Builder, Dim, Expr, Operand
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.contrib.fused_norm import simplified_layer_norm
from onnx_autodiff.rules.contrib.windowed_cache import unrolled, windowed
from onnx_autodiff.rules.nn import attention_ops
from onnx_autodiff.rules.nn.rotary import rotated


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
    key_scale: Expr | None = None,  # These two serve only a quantized cache.
    value_scale: Expr | None = None,
    query_norm: Expr | None = None,
    key_norm: Expr | None = None,
    query_lengths: Expr | None = None,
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
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    kv_cache_bit_width: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Expr]:
    _refuse_quantized_caches(k_quant_type, v_quant_type, kv_cache_bit_width)
    is_plain = causal and not qk_output and bias is None and query_lengths is None
    if sliding_window_cache and not (is_plain and local_window_size > 0):
        raise Unsupported(
            "its sliding_window_cache is covered only for a causal window; export a plain cache"
        )
    query, key, value = _by_head(query, key, value, num_heads, kv_num_heads)
    if query_norm is not None or key_norm is not None:
        query = _normalised(node, query, query_norm, q_norm_epsilon or qk_norm_epsilon)
        key = _normalised(node, key, key_norm, k_norm_epsilon or qk_norm_epsilon)
    count, lengths = query.shape[2], attention_ops.per_example(last_positions) + 1
    most: Dim = longest.ints[0] if longest.ints else longest.cast(INT64).reshape([])
    # Without new keys, the cache is another layer's, and already holds those of these queries.
    fresh, filled = count, key.shape[2]
    if query_lengths is not None:
        fresh = filled = attention_ops.per_example(query_lengths)
        is_token = attention_ops.query_positions(op, count, 0) < fresh
        query, key, value = (op.where(is_token, x, 0) for x in (query, key, value))
    is_first = query_lengths is None and op.size_of(most) == op.size_of(count)
    queries = attention_ops.query_positions(op, count, 0 if is_first else _starts(lengths, fresh))
    queries = queries.reshape([1, 1, count, 1]) if is_first else queries

    if do_rotary == 1:
        if cos is None or sin is None:
            raise Unsupported("do_rotary needs cos_cache and sin_cache")
        if positions is None:
            rows = queries.squeeze(3)
        else:
            rows = _given_rows(positions, count, most) if query_lengths is None else positions.unsqueeze(1)
        if query_lengths is not None:  # Padding may lie past the end of the tables.
            rows = op.where(is_token.squeeze(3), rows, 0)
        query, key = (_rotated(x, cos, sin, rows, rotary_interleaved == 1) for x in (query, key))

    buffer = past_key if sliding_window_cache else None
    if buffer is not None:
        past_key, past_value = (
            None if x is None else unrolled(x, _starts(lengths, filled), local_window_size, most)
            for x in (past_key, past_value)
        )

    width = most if past_key is None else op.maximum(most, past_key.shape[2])
    starts = _starts(lengths, filled)
    key, value = _cached(past_key, key, starts, width), _cached(past_value, value, starts, width)
    scores = attention_ops.capped(attention_ops.scores_of(query, key, scale or None), softcap)
    bias = None if bias is None else _widened(bias, width)

    visible = _visible(op.arange(width), queries, lengths, causal, local_window_size)
    visible = visible if query_lengths is None else visible & is_token
    masking = attention_ops.plus(op.where(visible, op.constant(0, query.dtype), -math.inf), bias)
    attends: Operand = 1
    if bias is not None or query_lengths is not None or local_window_size >= 0:
        # A query that sees no key gives zeros. In the usual kernel, the lowest float hides a key too.
        is_usual = query.dtype == FLOAT and not (softcap or qk_output)
        masking, attends = attention_ops.unmask_empty_rows(
            masking, float(FLOAT.min) if is_usual else -math.inf
        )
    if sinks is None and smooth_softmax == 1:
        sinks = op.full([1], 0, query.dtype)
    weights = _softmax(scores + masking, sinks)
    results = [
        attention_ops.merge_heads(attention_ops.grouped_product(weights, value) * attends),
        key,
        value,
    ]
    if buffer is not None:
        results[1:] = (windowed(x, lengths, local_window_size, buffer.shape[2]) for x in (key, value))
    if qk_output:
        shown = (
            op.where(visible, attention_ops.plus(scores, bias), 0) if qk_output == 1 else weights * attends
        )
        results.append(shown.slice(3, 0, most))
    return results


def _refuse_quantized_caches(key_type: str, value_type: str, bits: int) -> None:
    unusual = {
        "k_quant_type": key_type != "NONE",
        "v_quant_type": value_type != "NONE",
        "kv_cache_bit_width": bits,
    }
    if given := [name for name, is_set in unusual.items() if is_set]:
        raise Unsupported(f"its attribute {given[0]} is not covered; export it with a plain cache")


def _normalised(node: ir.Node, x: Expr, weight: Expr | None, epsilon: float) -> Expr:
    """Return an RMS norm over each head's features."""
    if weight is None:
        raise Unsupported("it needs both q_norm_weight and k_norm_weight, or neither")
    return simplified_layer_norm(x.op, node, x, weight, epsilon=epsilon)[0]


def _rotated(x: Expr, cos: Expr, sin: Expr, rows: Expr, interleaved: bool) -> Expr:
    """Return `x` with its rotary embedding.

    `rows` has each query's row of the tables. There are as many new keys, or none.
    """
    if x.op.size_of(x.shape[2]) != x.op.size_of(rows.shape[2]):
        rows = rows.slice(2, 0, x.shape[2]).sized([*rows.shape[:2], x.shape[2]])
    return rotated(x, cos.take(rows), sin.take(rows), 2 * cos.shape[1], interleaved)


def _starts(lengths: Expr, count: Dim) -> Expr:
    """Return where each example's new entries start.

    A first prompt is padded on the right, so it can be longer than an example's length.
    """
    return lengths.op.Max(lengths - count, 0)


def _visible(keys: Expr, queries: Expr, lengths: Expr, causal: int, window: int) -> Expr:
    visible = keys < lengths
    if causal:
        visible = visible & (keys <= queries)
    return visible & (keys > queries - window) if window >= 0 else visible


def _given_rows(positions: Expr, count: Dim, longest: Dim) -> Expr:
    """Return each query's row of the rotary tables.

    In a first prompt, the kernel counts on from the very first position and reads no other.
    """
    op = positions.op
    counted = op.arange(count) + positions.take(0).take(0)
    return op.where(op.Equal(count, longest), counted, positions).unsqueeze(1)


def _by_head(query: Expr, key: Expr | None, value: Expr | None, count: int, shared: int) -> list[Expr]:
    """Return the queries, keys and values by head. Without keys and values, the query holds all three."""
    if key is None or value is None:
        size = query.shape[2] // (count + 2 * shared)
        query, key, value = attention_ops.split_last(query, [count * size, shared * size, shared * size])
    return [
        attention_ops.split_heads(query, count),
        attention_ops.split_heads(key, shared),
        attention_ops.split_heads(value, shared),
    ]


def _cached(past: Expr | None, new: Expr, starts: Expr, width: Dim) -> Expr:
    """Return the KV cache: for each example its past, the new entries, and zeros up to `width`."""
    op, (batch, groups, count, size) = new.op, new.shape
    if past is None and op.size_of(width) == op.size_of(count):
        return new
    if past is None:
        kept = op.full([batch, groups, width, size], 0, new.dtype)
    else:
        # The unused part of a buffer can hold anything, NaN included.
        kept = op.where(op.arange(width).unsqueeze(1) < starts, _widened(past, width, axis=2), 0)
    return op.ScatterElements(
        kept, attention_ops.query_positions(op, count, starts).expand_as(new), new, axis=2
    )


def _widened(x: Expr, width: Dim, axis: int = 3) -> Expr:
    missing = width - x.shape[axis]
    return x if x.op.size_of(missing) == 0 else x.op.Pad(x, [0, missing], None, [axis])


def _softmax(scores: Expr, sinks: Expr | None) -> Expr:
    """Return the attention weights. A sink is one more score for each head, whose weight is dropped."""
    op = scores.op
    if sinks is None:
        return op.Softmax(scores, axis=-1)
    column = sinks.reshape([-1, 1, 1]).expand([*scores.shape[:3], 1])
    return op.Softmax(op.concat([column, scores], 3), axis=-1).slice(3, 1)
