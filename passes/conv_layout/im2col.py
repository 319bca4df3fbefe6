"""Fixed choices among the places of an image that is held as `[height * width, anything]`.

Each place is one long run in memory, so a Gather copies at full speed. The gradients gather as well,
because onnxruntime scatters entry by entry.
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
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.rules.composites.layers import Trace

_MARK = "picks"
# An offset that stays negative whatever is added to it.
_NOWHERE = -(2**40)


@dataclass(frozen=True)
class Line:
    """The place of each tap of each window along one axis, as `[taps, windows]`. Some may lie outside."""

    size: int
    positions: Array

    @classmethod
    def unchanged(cls, size: int) -> Line:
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
        """The offsets of the first tap that reads each entry, of the second and so on, as `[turns, size]`."""
        taps, windows = np.nonzero(self.inside)
        order = np.argsort(self.positions[taps, windows], kind="stable")
        taps, windows = taps[order], windows[order]
        entries = self.positions[taps, windows]
        turns = np.arange(len(entries)) - np.searchsorted(entries, entries)
        found = np.full((turns.max(initial=0) + 1, self.size), _NOWHERE)
        found[turns, entries] = taps * tap_step + windows * window_step
        return found


def pick(x: Expr, down: Line, across: Line) -> Expr:
    """What each window covers, or zeros, as `[tap down, tap across, window down, window across]` rows."""
    table = _table(x.op, down.offsets(across.size)[:, None, :, None], across.offsets(1)[:, None, :])
    return _marked((_with_last_row([x], 0) if _leave(down, across) else x).take(table), down, across)


def largest(x: Expr, down: Line, across: Line) -> Expr:
    """The largest entry of each window. Its taps must be neighbours, and one at least must lie inside."""
    padded = _with_last_row([x], -math.inf) if _leave(down, across) else x
    taps = map(padded.take, _tables(x.op, down.offsets(across.size), across.offsets(1)))
    return _marked(x.op.Max(*taps), down, across)


def _leave(*lines: Line) -> bool:
    """Whether any tap lies outside."""
    return not all(line.inside.all() for line in lines)


def _marked(y: Expr, down: Line, across: Line) -> Expr:
    node = y.value.producer()
    assert node is not None
    node.meta[_MARK] = {"down": down, "across": across}
    return y


def _table(op: Builder, down: Array, across: Array) -> Expr:
    """Row numbers, with -1 for nowhere. The file holds the two short terms, and the runtime folds the sum."""
    table = op.constant(down.astype(np.int64)) + op.constant(across.astype(np.int64))
    if min(down.min(), across.min()) < 0:
        table = op.Max(table, -1)
    return table.reshape([math.prod(np.broadcast_shapes(down.shape, across.shape))])


def _tables(op: Builder, down: Array, across: Array) -> list[Expr]:
    return [_table(op, row[:, None], column) for row in down for column in across]


def _with_last_row(parts: Sequence[Expr], fill: float) -> Expr:
    first = parts[0]
    return first.op.concat([*parts, first.op.full([1, first.shape[1]], fill, first.dtype)])


def _put_back(parts: Sequence[Expr], down: Line, across: Line) -> Expr:
    """The transpose of `pick`, for rows that come in `parts`."""
    windows = down.count * across.count
    rows, columns = down.readers(across.taps * windows, across.count), across.readers(windows, 1)
    g = _with_last_row(parts, 0)
    return functools.reduce(operator.add, map(g.take, _tables(g.op, rows, columns)))


def _pick_gradient(s: Site, g: Expr, x: Expr, *, down: Line, across: Line) -> Grads:
    yield x, _put_back([g], down, across)


def _largest_gradient(s: Site, g: Expr, x: Expr, *, down: Line, across: Line) -> Grads:
    """The first of equal entries takes it all, as in MaxPool."""
    # A tap outside stands in for the nearest entry, which its window covers anyway.
    down, across = (Line(line.size, line.positions.clip(0, line.size - 1)) for line in (down, across))
    # Gathered again and not saved. Counted from the end, or onnxruntime would merge these with the originals.
    tables = _tables(s.op, down.offsets(across.size), across.offsets(1))
    taps = [x.take(table - down.size * across.size) for table in tables]
    # Taps are compared with one another, since a recomputed `x` may differ from the saved result.
    best_later = list(itertools.accumulate(taps[:0:-1], s.op.Max))[::-1]
    shares = []
    for tap, rival in zip(taps, best_later, strict=False):
        wins = tap >= rival
        shares.append(s.mask(g, wins))
        g = s.mask(g, ~wins) if s.unbounded else g - shares[-1]
    yield x, _put_back([*shares, g], down, across)


def _from_images(
    gradient: Callable[..., Grads], gathers: Sequence[ir.Value | None], node: ir.Node
) -> Composite | None:
    if (lines := node.meta.get(_MARK)) is None:
        return None
    trace = Trace(node)
    x, *others = (trace.input(value, "Gather") for value in gathers)
    if any(other is not x for other in others):
        return None
    x = trace.input(x, "Concat") if _leave(*lines.values()) else x
    return None if x is None else Composite(Rule(gradient), [x], trace.nodes, lines)


@composite("Gather")
def picked(node: ir.Node) -> Composite | None:
    return _from_images(_pick_gradient, node.outputs, node)


@composite("Max")
def pooled(node: ir.Node) -> Composite | None:
    return _from_images(_largest_gradient, node.inputs, node)
