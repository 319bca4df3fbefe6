"""Padding and cropping."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import END, Dim, Expr
from onnx_autodiff.rules.tensor.index import scatter_add, scatter_slices, scatter_traced
from onnx_autodiff.rules.tensor.slicing import entry


@vjp("Pad", selects=True)
def pad(
    s: Site,
    g: Expr,
    x: Expr,
    pads: Expr,
    value: Expr | None = None,
    axes: Expr | None = None,
    *,
    mode: str = "constant",
) -> Grads:
    if s.needs(value) and mode == "constant":
        border = s.op.Pad(s.op.zeros_like(x), pads, 1, axes) > 0
        yield value, s.mask(g, border).sum().reshape_as(value)
    if not s.needs(x):
        return
    if mode == "constant":
        yield x, _cropped(g, pads, axes)
    elif x.facts.shape is None or (axes is not None and axes.ints is None):
        yield x, scatter_traced(x, g, lambda numbers: s.op.Pad(numbers, pads, None, axes, mode=mode))
    else:
        along = range(x.rank) if axes is None else axes.ints or ()
        for i, axis in enumerate(along):
            g = _folded(g, axis % x.rank, x.shape[axis], entry(pads, i), entry(pads, i + len(along)), mode)
        yield x, g


def _cropped(g: Expr, pads: Expr, axes: Expr | None) -> Expr:
    listed = pads.ints
    if not listed or min(listed) < 0 or (axes is not None and axes.ints is None):
        return g.op.Pad(g, -pads, None, axes)
    half = len(listed) // 2
    return g.op.Slice(
        g, listed[:half], [-after or END for after in listed[half:]], None if axes is None else axes.ints
    )


def _folded(g: Expr, axis: int, size: Dim, before: Dim, after: Dim, mode: str) -> Expr:
    """Add what lies in the margins of one axis to the entries that were copied there."""
    if before == 0 and after == 0:
        return g
    op, shape = g.op, [*g.shape[:axis], size, *g.shape[axis + 1 :]]
    sources = op.Pad(op.arange(size), [before, after], mode=mode)
    if not (isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0):
        return scatter_add(op.full(shape, 0, g.dtype).sized(shape), sources, g, axis)
    # Scattering is slow, so only the margins are scattered.
    margins = op.concat([op.arange(before), op.arange(0, start=-after)])
    inside = g.slice(axis, before, -after or END).sized(shape)
    return scatter_slices(inside, op.Gather(sources, margins), op.Gather(g, margins, axis=axis), axis)


@vjp("CenterCropPad", selects=True)
def center_crop_pad(s: Site, g: Expr, x: Expr, shape: Expr, *, axes: Sequence[int] | None = None) -> Grads:
    # Cropping and padding round their offsets alike, so each is the other's transpose.
    sizes = x.shape_tensor if axes is None else x.shape_tensor.take(list(axes))
    yield x, s.op.CenterCropPad(g, sizes, axes=axes)
