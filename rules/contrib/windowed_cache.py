"""GroupQueryAttention's `sliding_window_cache`: a buffer that holds only each example's latest positions."""

from __future__ import annotations

from onnx_autodiff.compiler.build.expr import Dim, Expr


def unrolled(buffer: Expr, lengths: Expr, window: int, width: Dim) -> Expr:
    """Return a cache with a row for each of `width` positions. Those that the buffer lacks hold zeros."""
    op, capacity = buffer.op, buffer.shape[2]
    positions = op.arange(width).unsqueeze(1)
    rows = positions - _evicted(lengths, capacity, window)
    return _rows_or_zeros(buffer, rows, (rows >= 0) & (rows < capacity) & (positions < lengths))


def windowed(cache: Expr, lengths: Expr, window: int, capacity: Dim) -> Expr:
    """Return what a buffer keeps of a cache that has a row for each position."""
    positions = cache.op.arange(capacity).unsqueeze(1) + _evicted(lengths, capacity, window)
    return _rows_or_zeros(cache, positions, positions < lengths)


def _evicted(lengths: Expr, capacity: Dim, window: int) -> Expr:
    """Return how many positions are gone. A full buffer drops at once all that the next window leaves out."""
    op = lengths.op
    at_once = op.maximum(capacity - window + 1, 1)
    return (op.Max(lengths - capacity, 0) + (at_once - 1)) // at_once * at_once


def _rows_or_zeros(x: Expr, rows: Expr, is_held: Expr) -> Expr:
    op, (batch, groups, count, size) = x.op, x.shape
    shape = [batch, groups, rows.shape[2], size]
    indices = op.where(is_held, rows, count).expand(shape)
    return op.GatherElements(op.Pad(x, [0, 1], None, [2]), indices, axis=2).sized(shape)
