"""Operators that write updates into a tensor."""

from __future__ import annotations

from collections.abc import Callable

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr, widened
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.common.products import Map, product_gradient
from onnx_autodiff.rules.tensor import index


@vjp("ScatterElements", selects=True)
def scatter_elements(
    s: Site, g: Expr, data: Expr, indices: Expr, updates: Expr, *, axis: int = 0, reduction: str = "none"
) -> Grads:
    def read(t: Expr) -> Expr:
        return s.op.GatherElements(_cropped(t, updates, axis), indices, axis=axis).shaped_as(updates)

    def write(base: Expr, values: Expr, how: str) -> Expr:
        if how == "none":
            return s.op.ScatterElements(base, indices, values, axis=axis)
        return index.scatter_elements(base, indices, values, axis, how)

    yield from _scatter(s, g, data, updates, reduction, read, write)


def _cropped(x: Expr, updates: Expr, axis: int) -> Expr:
    """Return `x` no longer than the indices, but along `axis`. By Pad, since a runtime may drop a Slice."""
    if (
        not x.op.context.quirks.gather_needs_equal_axes
        or x.facts.shape is None
        or updates.facts.shape is None
    ):
        return x
    axes = [i for i in range(x.rank) if i != axis % x.rank and x.facts.shape[i] != updates.facts.shape[i]]
    return index.zero_pad(x, {i: (0, updates.shape[i] - x.shape[i]) for i in axes}) if axes else x


@vjp("ScatterND", selects=True)
def scatter_nd(
    s: Site, g: Expr, data: Expr, indices: Expr, updates: Expr, *, reduction: str = "none"
) -> Grads:
    def read(t: Expr) -> Expr:
        return s.op.GatherND(t, indices).shaped_as(updates)

    def write(base: Expr, values: Expr, how: str) -> Expr:
        if how == "none":
            return s.op.ScatterND(base, indices, values)
        matrix, rows = index.addressed_rows(s.op, data, indices)
        slices = values.reshape([rows.shape[0], matrix[1]])
        return index.scatter_slices(base.reshape(matrix), rows, slices, 0, how).reshape_as(data)

    yield from _scatter(s, g, data, updates, reduction, read, write)


@vjp("TensorScatter", selects=True)
def tensor_scatter(
    s: Site,
    g: Expr,
    cache: Expr,
    update: Expr,
    starts: Expr | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Grads:
    axis %= cache.rank
    slots = s.op.arange(update.shape[axis]).unsqueeze(i for i in range(cache.rank) if i != axis)
    if starts is not None:
        slots = slots + starts.unsqueeze(range(1, cache.rank))
    if mode == "circular":
        slots = slots % cache.shape[axis]
    yield from scatter_elements(s, g, cache, slots.expand_as(update), update, axis=axis)


def _scatter(
    s: Site,
    g: Expr,
    data: Expr,
    updates: Expr,
    reduction: str,
    read: Map,
    write: Callable[[Expr, Expr, str], Expr],
) -> Grads:
    """Yield the VJP of a scatter.

    `read` takes the entries that the updates go to, and `write(base, values, reduction)` changes them.
    """
    op = s.op

    def add(values: Expr) -> Expr:
        return write(op.zeros_like(data), values, "add")

    def multiply(values: Expr) -> Expr:
        return write(op.full(data.shape_tensor, 1, data.dtype).shaped_as(data), values, "mul")

    match reduction:
        case "none" | "add":
            yield data, g if reduction == "add" else write(g, op.zeros_like(updates), "none")
            yield updates, read(g)
        case "mul":
            yield data, g * multiply(updates)
            yield updates, product_gradient(g * data, updates, multiply=multiply, add=add, spread=read)
        case "max" | "min":
            # Not the saved output, whose last bits may differ from those of its own entry.
            y = write(widened(data), widened(updates), reduction)
            kept, won = widened(data).equals(y), widened(updates).equals(read(y))
            # Ties share the gradient equally. Nothing equals a NaN result.
            per_winner = g / op.Max(write(kept.cast(g.dtype), won.cast(g.dtype), "add"), 1)
            yield data, s.mask(per_winner, kept)
            yield updates, s.mask(read(per_winner), won)
        case _:
            raise Unsupported(f"its reduction '{reduction}' is not one of none, add, mul, max and min")
