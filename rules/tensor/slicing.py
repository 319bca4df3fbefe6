"""Cutting tensors apart and joining them."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.autodiff.summation import zeros
from onnx_autodiff.compiler.build.expr import END, INT64, Dim, Expr
from onnx_autodiff.compiler.shapes.sizes import non_negative
from onnx_autodiff.rules.tensor.index import scatter_distinct, scatter_traced, size_along, zero_pad

# On the node that ends a Slice's gradient: that it is `scatter_distinct`'s, and the most entries by axis.
STRIDED, LONGEST = "spreads a strided slice", "longest slice"


def entry(vector: Expr, index: int) -> Dim:
    """Return one entry of an integer vector: a number if it is known."""
    known = vector.facts.entries and vector.facts.entries[index]
    return known if isinstance(known, int) else vector.take(index).cast(INT64)


@vjp("Concat")
def concat(s: Site, g: Expr, *parts: Expr, axis: int) -> Grads:
    sizes = [size_along(x, axis) for x in parts]
    wanted = [i for i, x in enumerate(parts) if s.needs(x)]
    if len(wanted) > 1:
        yield from zip(parts, s.op.multi("Split", len(parts), g, sizes, axis=axis), strict=True)
    else:
        start = sum(sizes[: wanted[0]])
        yield parts[wanted[0]], g.slice(axis, start, start + sizes[wanted[0]])


@vjp("Split", multi_output=True, selects=True)
def split(
    s: Site,
    gs: Sequence[Expr | None],
    x: Expr,
    sizes: Expr | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> Grads:
    read = [(i, g) for i, g in enumerate(gs) if g is not None]
    if len(read) == 1 and x.facts.shape is not None and read[0][1].facts.shape is not None:
        # As a Slice's, so that many of them can be joined.
        (index, g), lengths = read[0], None if sizes is None else sizes.ints
        before = sum(lengths[:index] if lengths else (size_along(s.output(i), axis) for i in range(index)))
        yield x, zero_pad(g, {axis: (before, x.shape[axis] - before - g.shape[axis])})
        return
    yield x, s.op.concat([zeros(s.output(i)) if g is None else g for i, g in enumerate(gs)], axis)


@vjp("Slice", selects=True)
def sliced(
    s: Site, g: Expr, x: Expr, starts: Expr, ends: Expr, axes: Expr | None = None, steps: Expr | None = None
) -> Grads:
    along = _sliced_axes(starts, axes)
    if along is None or x.facts.shape is None:
        yield x, scatter_traced(x, g, lambda numbers: s.op.Slice(numbers, starts, ends, axes, steps))
        return
    margins: dict[int, tuple[Dim, Dim]] = {}
    longest, piece = {}, g
    for i, axis in enumerate(along):
        size, start, step = x.shape[axis], entry(starts, i), 1 if steps is None else entry(steps, i)
        if isinstance(span := s.op.size_of(entry(ends, i)) - s.op.size_of(start), int) and span > 0:
            longest[axis % x.rank] = span
        if step == 1:
            before = _clamped(x, start, size)
            margins[axis] = before, size - before - g.shape[axis]
        elif step == -1 and s.op.size_of(g.shape[axis]) == s.op.size_of(size):
            g = g.slice(axis, -1, -END, -1)
        else:
            if isinstance(step, int) and step > 0:
                taken = s.op.arange(g.shape[axis]) * step + _clamped(x, start, size)
            else:
                taken = s.op.arange(size).slice(0, start, entry(ends, i), step)
            g = _marked(scatter_distinct(size, taken, g, axis), STRIDED, True)
    g = zero_pad(g, margins)
    # A bound holds for the piece only if no axis was spread before, and no step runs backwards.
    is_plain = (
        steps is None or steps.ints == [1] * len(along) or (len(along) == 1 and min(steps.ints or [0]) > 0)
    )
    yield x, _marked(g, LONGEST, longest) if is_plain and g is not piece else g


def _marked(g: Expr, key: str, note: object) -> Expr:
    node = g.value.producer()
    assert node is not None
    node.meta[key] = note
    return g


def _sliced_axes(starts: Expr, axes: Expr | None) -> Sequence[int] | None:
    if axes is not None:
        return axes.ints
    shape = starts.facts.static_shape
    return None if shape is None else range(shape[0])


def _clamped(x: Expr, start: Dim, size: Dim) -> Dim:
    """Return where a forward slice of `x` really starts."""
    op = x.op
    if non_negative(op.size_of(start)):
        return op.minimum(start, size)
    if isinstance(start, int):
        return op.maximum(size + start, 0)
    return op.minimum(op.maximum(start + (start < 0).cast(INT64) * size, 0), size)
