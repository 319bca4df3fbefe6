"""The standard's Attention."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition
from onnx_autodiff.compiler.build.expr import Builder, Dim, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.nn import attention_ops


@decomposition("Attention")
def attention(
    op: Builder,
    node: ir.Node,
    query: Expr,
    key: Expr,
    value: Expr,
    mask: Expr | None = None,
    past_key: Expr | None = None,
    past_value: Expr | None = None,
    lengths: Expr | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Expr | None]:
    merged = query.rank == 3
    if merged:
        if min(q_num_heads, kv_num_heads) < 1:
            raise Unsupported("with inputs of rank 3, it needs q_num_heads and kv_num_heads")
        query = attention_ops.split_heads(query, q_num_heads)
        key, value = (
            attention_ops.split_heads(key, kv_num_heads),
            attention_ops.split_heads(value, kv_num_heads),
        )
    key, value = attention_ops.with_past(past_key, key), attention_ops.with_past(past_value, value)

    reach = left_window_size, 0 if is_causal else right_window_size
    restriction = attention_ops.penalty(_visible(query, key, past_key, lengths, *reach), query.dtype)
    bias = attention_ops.total(
        None if mask is None else _as_bias(mask, key.shape[2], query.dtype), restriction
    )
    # Before opset 25, onnxruntime's kernel lets the lowest finite number stand for minus infinity.
    floor = float(query.dtype.min) if op.opset < 25 else -math.inf
    may_hide_all = mask is not None or lengths is not None or left_window_size >= 0
    finite, attends = (
        attention_ops.unmask_empty_rows(bias, floor) if bias is not None and may_hide_all else (bias, 1)
    )

    raw = attention_ops.scores_of(query, key, scale)
    scores = attention_ops.capped(raw, softcap)
    weights = _softmax(attention_ops.plus(scores, finite), softmax_precision)
    context = attention_ops.grouped_product(weights, value.cast(query.dtype)) * attends
    stages = [raw, scores, scores if bias is None else scores + op.Max(bias, floor), weights * attends]
    shown = dict(enumerate(stages)).get(qk_matmul_output_mode)
    return [attention_ops.merge_heads(context) if merged else context, key, value, shown]


def _visible(
    query: Expr, key: Expr, past: Expr | None, lengths: Expr | None, left: int, right: int
) -> list[Expr]:
    """Return the conditions under which a query sees a key. A negative reach is unbounded."""
    op, count = query.op, query.shape[2]
    keys, conditions = op.arange(key.shape[2]), []
    offset: Dim = 0 if past is None else past.shape[2]
    if lengths is not None:
        conditions.append(keys < attention_ops.per_example(lengths))
        offset = attention_ops.per_example(lengths) - count
    queries = attention_ops.query_positions(op, count, offset)
    if left >= 0:
        conditions.append(keys >= queries - left)
    if right >= 0:
        conditions.append(keys <= queries + right)
    return conditions


def _as_bias(mask: Expr, width: Dim, dtype: ir.DataType) -> Expr:
    """Return `mask` as an additive bias. One that is too short hides the keys after its end."""
    op = mask.op
    bias = op.where(mask, op.constant(0, dtype), -math.inf) if mask.dtype == ir.DataType.BOOL else mask
    missing = width - mask.shape[-1]
    if op.size_of(missing) == 0:
        return bias.cast(dtype)
    return op.Pad(bias.cast(dtype), [*[0] * (2 * mask.rank - 1), missing], -math.inf)


def _softmax(scores: Expr, precision: int) -> Expr:
    # A narrower precision than that of the scores would only add rounding.
    dtype = ir.DataType(precision) if precision else scores.dtype
    wide = scores.cast(dtype) if dtype.itemsize > scores.dtype.itemsize else scores
    return scores.op.Softmax(wide, axis=-1).cast(scores.dtype)
