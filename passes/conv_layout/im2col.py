"""im2col, col2im and max pooling as Gather nodes, on images stored as `[height * width, features]`.

Each pixel is one long run in memory, so a Gather copies at full speed. The gradients gather as well, because
onnxruntime scatters entry by entry.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Composite, Grads, Rule, composite
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.build.pattern import Tensor, ops
from onnx_autodiff.compiler.shapes.facts import Array

_MARK = "im2col"
# An offset that stays negative whatever is added to it.
_NOWHERE = -(2**40)


@dataclass(frozen=True)
class TapTable:
    """The position of each tap of each window along one axis, as `[taps, windows]`.

    Some lie in the padding.
    """

    size: int
    positions: Array

    @classmethod
    def unchanged(cls, size: int) -> TapTable:
        return cls(size, np.arange(size)[None])

    @property
    def taps(self) -> int:
        return int(self.positions.shape[0])

    @property
    def count(self) -> int:
        return int(self.positions.shape[1])

    @property
    def inside(self) -> Array:
        return (self.positions >= 0) & (self.positions < self.size)

    def offsets(self, step: int) -> Array:
        return np.where(self.inside, self.positions * step, _NOWHERE)

    def readers(self, tap_step: int, window_step: int) -> Array:
        """Return the offsets of the taps that read each entry, one after another, as `[turns, size]`."""
        taps, windows = np.nonzero(self.inside)
        order = np.argsort(self.positions[taps, windows], kind="stable")
        taps, windows = taps[order], windows[order]
        entries = self.positions[taps, windows]
        turns = np.arange(len(entries)) - np.searchsorted(entries, entries)
        found = np.full((turns.max(initial=0) + 1, self.size), _NOWHERE)
        found[turns, entries] = taps * tap_step + windows * window_step
        return found


def im2col(x: Expr, down: TapTable, across: TapTable) -> Expr:
    """Return each window's padded pixels, as `[tap down, tap across, window down, window across]` rows."""
    table = _row_indices(x.op, down.offsets(across.size)[:, None, :, None], across.offsets(1)[:, None, :])
    return _marked((_with_last_row([x], 0) if _reads_padding(down, across) else x).take(table), down, across)


def window_max(x: Expr, down: TapTable, across: TapTable) -> Expr:
    """Return the largest entry of each window.

    Its taps must be neighbours, and one at least must lie inside.
    """
    padded = _with_last_row([x], -math.inf) if _reads_padding(down, across) else x
    taps = map(padded.take, _row_indices_by_tap(x.op, down.offsets(across.size), across.offsets(1)))
    return _marked(x.op.Max(*taps), down, across)


def _reads_padding(*axes: TapTable) -> bool:
    """Return whether any tap lies outside."""
    return not all(axis.inside.all() for axis in axes)


def _marked(y: Expr, down: TapTable, across: TapTable) -> Expr:
    node = y.value.producer()
    assert node is not None
    node.meta[_MARK] = {"down": down, "across": across}
    return y


def _row_indices(op: Builder, down: Array, across: Array) -> Expr:
    """Return row numbers, with -1 for padding.

    The file holds two short terms, and the runtime folds their sum.
    """
    table = op.constant(down.astype(np.int64)) + op.constant(across.astype(np.int64))
    if min(down.min(), across.min()) < 0:
        table = op.Max(table, -1)
    return table.reshape([math.prod(np.broadcast_shapes(down.shape, across.shape))])


def _row_indices_by_tap(op: Builder, down: Array, across: Array) -> list[Expr]:
    return [_row_indices(op, row[:, None], column) for row in down for column in across]


def _with_last_row(parts: Sequence[Expr], fill: float) -> Expr:
    first = parts[0]
    return first.op.concat([*parts, first.op.full([1, first.shape[1]], fill, first.dtype)])


def _col2im(parts: Sequence[Expr], down: TapTable, across: TapTable) -> Expr:
    """Return the transpose of `im2col`, for rows that come in `parts`."""
    windows = down.count * across.count
    rows, columns = down.readers(across.taps * windows, across.count), across.readers(windows, 1)
    g = _with_last_row(parts, 0)
    return functools.reduce(operator.add, map(g.take, _row_indices_by_tap(g.op, rows, columns)))


def _im2col_gradient(s: Site, g: Expr, x: Expr, *, down: TapTable, across: TapTable) -> Grads:
    yield x, _col2im([g], down, across)


def _window_max_gradient(s: Site, g: Expr, x: Expr, *, down: TapTable, across: TapTable) -> Grads:
    """Yield the VJP of `window_max`. The first of equal entries takes it all, as in MaxPool."""
    # A tap outside stands in for the nearest entry, which its window covers anyway.
    down, across = (TapTable(axis.size, axis.positions.clip(0, axis.size - 1)) for axis in (down, across))
    # Gathered again and not saved. Counted from the end, or onnxruntime would merge these with the originals.
    tables = _row_indices_by_tap(s.op, down.offsets(across.size), across.offsets(1))
    taps = [x.take(table - down.size * across.size) for table in tables]
    # Taps are compared with one another, since a recomputed `x` may differ from the saved result.
    best_later = list(itertools.accumulate(taps[:0:-1], s.op.Max))[::-1]
    parts = []
    for tap, rival in zip(taps, best_later, strict=False):
        wins = tap >= rival
        parts.append(s.mask(g, wins))
        g = s.mask(g, ~wins) if s.unbounded else g - parts[-1]
    yield x, _col2im([*parts, g], down, across)


def _from_images(gradient: Callable[..., Grads], node: ir.Node) -> Composite | None:
    """Return the composite that ends in a marked Gather, or in a marked Max of several."""
    if (axes := node.meta.get(_MARK)) is None:
        return None
    x = Tensor("x")
    tap = ops.Gather(ops.Concat(x, ...) if _reads_padding(*axes.values()) else x, ...)
    found = (tap | ops.Max(*[tap] * len(node.inputs))).match(node.outputs[0])
    return None if found is None else Composite(Rule(gradient), [found["x"]], found.nodes, axes)


@composite("Gather")
def im2col_composite(node: ir.Node) -> Composite | None:
    return _from_images(_im2col_gradient, node)


@composite("Max")
def max_pool_composite(node: ir.Node) -> Composite | None:
    return _from_images(_window_max_gradient, node)
