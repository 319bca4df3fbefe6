"""Rotary position embeddings, the standard's and onnxruntime's."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition
from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.nn.attention_ops import split_last


def rotated(x: Expr, cos: Expr, sin: Expr, width: Dim, interleaved: int) -> Expr:
    """Return `x` with its first `width` features turned in pairs.

    The tables broadcast against half of those.
    """
    op, (*lead, size), half = x.op, x.shape, width // 2
    if isinstance(half, int) and isinstance(given := cos.shape[-1], int) and given != half:
        raise Unsupported(f"its tables have {given} columns for {half} pairs of features; trim them")
    turning, *rest = [x] if op.size_of(size - width) == 0 else split_last(x, [width, size - width])
    if interleaved:
        cos, sin = cos.unsqueeze(cos.rank), sin.unsqueeze(sin.rank)
        real, imaginary = split_last(turning.reshape([*lead, half, 2]), [1, 1])
    else:
        real, imaginary = split_last(turning, [half, half])
    turned = op.concat([real * cos - imaginary * sin, real * sin + imaginary * cos], real.rank - 1)
    return op.concat([turned.reshape([*lead, width]), *rest], x.rank - 1)


def _embedded(x: Expr, cos: Expr, sin: Expr, heads: Dim, width: int, interleaved: int) -> Expr:
    """Return `x` with its rotary embedding.

    The tables have a row for each token. With rank 3, the heads of `x` lie side by side.
    """
    if x.rank == 4:
        split, head_axis = x, -3
    else:
        batch, length, hidden = x.shape
        split, head_axis = x.reshape([batch, length, heads, hidden // heads]), -2
    cos, sin = (table.unsqueeze(table.rank + 1 + head_axis) for table in (cos, sin))
    return rotated(split, cos, sin, width or split.shape[3], interleaved).reshape_as(x)


@decomposition("RotaryEmbedding")
def rotary_embedding(
    op: Builder,
    node: ir.Node,
    x: Expr,
    cos: Expr,
    sin: Expr,
    positions: Expr | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Expr:
    if x.rank == 3 and num_heads < 1:
        raise Unsupported("with an input of rank 3, it needs num_heads")
    if positions is not None:
        cos, sin = cos.take(positions), sin.take(positions)
    return _embedded(x, cos, sin, num_heads, rotary_embedding_dim, interleaved)


@decomposition("com.microsoft::RotaryEmbedding")
def contrib_rotary_embedding(
    op: Builder,
    node: ir.Node,
    x: Expr,
    positions: Expr,
    cos: Expr,
    sin: Expr,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Expr:
    if is_packed_batching or scale != 1:
        raise Unsupported("is_packed_batching and scale are not covered; export the model without them")
    if positions.rank < 2:
        # A single number is the position of the first token.
        positions = op.arange(x.shape[-2]) + positions.cast(INT64)
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    cos, sin = (_narrowed(table, rotary_embedding_dim // 2).take(positions) for table in (cos, sin))
    return _embedded(x, cos, sin, heads, rotary_embedding_dim, interleaved)


def _narrowed(table: Expr, pairs: int) -> Expr:
    """Return a table as the kernel reads it: in rows of `pairs` entries, however long its own rows are."""
    rows, columns = table.shape
    if not pairs or columns == pairs:
        return table
    return table.reshape([-1]).slice(0, 0, rows * pairs).reshape([rows, pairs])


@decomposition("com.microsoft::MRotaryEmbedding")
def multimodal_rotary_embedding(
    op: Builder,
    node: ir.Node,
    x: Expr,
    positions: Expr,
    cos: Expr,
    sin: Expr,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Expr:
    if is_packed_batching or mrope_layout not in (0, 1):
        raise Unsupported("is_packed_batching and this mrope_layout are not covered; export it without them")
    # A token has three positions: in time, height and width. Each pair of features follows one of them.
    pairs = np.arange(sum(mrope_section))
    in_turn = np.where(pairs // 3 < np.take(mrope_section, pairs % 3), pairs % 3, 0)
    followed = in_turn if mrope_layout else np.repeat(np.arange(3), mrope_section)
    entries = positions.cast(INT64).move_axis(0, 2).take(followed, 2) * len(pairs) + op.constant(pairs, INT64)
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    cos, sin = (table.reshape([-1]).take(entries) * scale for table in (cos, sin))
    return _embedded(x, cos, sin, heads, rotary_embedding_dim, interleaved)
