"""What all attention operators share. Tensors are laid out as [batch, heads, positions, features]."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr
from onnx_autodiff.compiler.errors import Unsupported


def split_heads(x: Expr, heads: int) -> Expr:
    batch, length, hidden = x.shape
    return x.reshape([batch, length, heads, hidden // heads]).transpose([0, 2, 1, 3])


def merge_heads(x: Expr) -> Expr:
    batch, heads, length, size = x.shape
    return x.transpose([0, 2, 1, 3]).reshape([batch, length, heads * size])


def split_last(x: Expr, sizes: Sequence[Dim]) -> list[Expr]:
    return x.op.multi("Split", len(sizes), x, sizes, axis=x.rank - 1)


def with_past(past: Expr | None, new: Expr) -> Expr:
    return new if past is None else new.op.concat([past, new], 2)


def grouped_product(rows: Expr, shared: Expr) -> Expr:
    """Return `rows @ shared` for grouped-query attention.

    Heads that share a matrix are stacked, so it is never copied.
    """
    batch, heads, length, size = rows.shape
    groups = shared.shape[1]
    if rows.op.size_of(heads) == rows.op.size_of(groups):
        return rows @ shared
    product = rows.reshape([batch, groups, heads // groups * length, size]) @ shared
    return product.reshape([batch, heads, length, shared.shape[3]])


def scores_of(query: Expr, key: Expr, scale: float | None) -> Expr:
    op, size = query.op, query.shape[3]
    if scale is not None:
        scaled = query * scale
    elif isinstance(size, int):
        scaled = query * size**-0.5
    else:
        scaled = query / op.Sqrt(size.cast(query.dtype))
    return grouped_product(scaled, key.mT)


def capped(scores: Expr, softcap: float) -> Expr:
    if softcap < 0:
        raise Unsupported("its softcap is negative; make it positive, or 0 for none")
    return scores.op.Tanh(scores / softcap) * softcap if softcap else scores


def per_example(vector: Expr) -> Expr:
    """Return one integer for each example, ready to broadcast against scores."""
    return vector.cast(INT64).reshape([-1, 1, 1, 1])


def query_positions(op: Builder, length: Dim, offset: Dim) -> Expr:
    """Return a column with the position of each query among the keys."""
    return op.arange(length).unsqueeze(1) + offset


def penalty(conditions: Sequence[Expr], dtype: ir.DataType, fill: float = -math.inf) -> Expr | None:
    """Return 0 where all conditions hold, and `fill` elsewhere."""
    if not conditions:
        return None
    allowed = functools.reduce(operator.and_, conditions)
    return allowed.op.where(allowed, allowed.op.constant(0, dtype), fill)


def unmask_empty_rows(bias: Expr, floor: float = -math.inf) -> tuple[Expr, Expr]:
    """Return `bias` with zeros in each row that is nowhere above `floor`, and a mask of the others.

    Such a row gets finite weights and is zeroed afterwards, so that no NaN arises and none is hidden.
    """
    attends = (~(bias <= floor)).cast(ir.DataType.FLOAT).sum(-1, keepdims=True) > 0
    return bias.op.where(attends, bias, 0), attends.cast(bias.dtype)


def total(*terms: Expr | None) -> Expr | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def plus(x: Expr, term: Expr | None) -> Expr:
    return x if term is None else x + term
