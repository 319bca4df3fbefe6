"""Gathers, and the scatter-adds that are their gradients."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr, prod, widened

# Up to this many rows, a product with one-hot vectors is several times faster than a scatter.
_FEW_ROWS = 64


def count_of(x: Expr) -> Dim:
    return x.op.Size(x) if x.facts.shape is None else prod(x.shape)


def size_along(x: Expr, axis: int) -> Dim:
    return x.shape_tensor.take(axis) if x.facts.shape is None else x.shape[axis]


def positions(x: Expr) -> Expr:
    """Return a tensor shaped like `x` that numbers its entries."""
    return x.op.arange(count_of(x)).reshape_as(x)


def zero_pad(x: Expr, margins: Mapping[int, tuple[Dim, Dim]]) -> Expr:
    """Return `x` with zeros before and after it, by axis."""
    by_axis = {axis % x.rank: pair for axis, pair in margins.items()}
    pads = [by_axis.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(x.rank)]
    if all(x.op.size_of(pad) == 0 for pad in pads):
        return x
    padded = x.op.Pad(x, pads)
    if (node := padded.value.producer()) is not None:
        node.meta["adds zeros"] = x.facts.shape  # It crops nothing, so a sum of many can be one node.
    return padded


def scatter_elements(base: Expr, indices: Expr, updates: Expr, axis: int, reduction: str = "add") -> Expr:
    """Return a ScatterElements in at least float32, since onnxruntime lacks its reductions in float16.

    ScatterND is no substitute: with several threads, it loses updates whose indices repeat.
    """
    result = base.op.ScatterElements(widened(base), indices, widened(updates), axis=axis, reduction=reduction)
    return result.cast(updates.dtype)


def scatter_slices(base: Expr, indices: Expr, updates: Expr, axis: int, reduction: str = "add") -> Expr:
    """Combine slice `i` of `updates` with slice `indices[i]` of `base`. `axis` is not negative."""
    column = indices.unsqueeze(other for other in range(base.rank) if other != axis)
    return scatter_elements(base, column.expand_as(updates), updates, axis, reduction)


def scatter_add(x: Expr, indices: Expr, g: Expr, axis: int) -> Expr:
    """Return the transpose of `x.take(indices, axis)`, applied to `g`. Only the shape of `x` is read."""
    return _scatter_add(x.shape, indices, g, axis % x.rank).shaped_as(x)


def _scatter_add(shape: Sequence[Dim], indices: Expr, g: Expr, axis: int) -> Expr:
    op, size, count = g.op, shape[axis], count_of(indices)
    slices = g.reshape([*shape[:axis], count, *shape[axis + 1 :]])
    if _is_run(indices):
        first = indices.ints[0] if indices.ints else indices.reshape([]).cast(INT64)
        start = first if isinstance(first, int) and first >= 0 else first % size
        return zero_pad(slices, {axis: (start, size - start - count)})
    dense = scatter_slices(op.full(shape, 0, widened(g).dtype), indices.reshape([count]), slices, axis)
    if axis == 0 and (scatter := dense.value.producer()) is not None and scatter.op_type == "ScatterElements":
        scatter.meta["whole rows"] = True  # An optimizer can do without the dense matrix.
    return dense


def _is_run(indices: Expr) -> bool:
    """Return whether `indices` are known to address consecutive slices."""
    if not (listed := indices.ints):
        return count_of(indices) == 1
    first, last = listed[0], listed[-1]
    return listed == list(range(first, first + len(listed))) and not first < 0 <= last


def scatter_distinct(size: Dim, indices: Expr, g: Expr, axis: int) -> Expr:
    """Return `scatter_add` for a vector without repeats, into an axis of `size`.

    Gathering copies whole slices.
    """
    op, count = g.op, size_along(indices, 0)
    sources = op.ScatterElements(op.full([size], 0, INT64), indices, op.arange(count + 1, start=1))
    return op.Gather(zero_pad(g, {axis: (1, 0)}), sources, axis=axis)


def scatter_traced(x: Expr, g: Expr, select: Callable[[Expr], Expr]) -> Expr:
    """Return the transpose of a `select` that only copies entries, found by running it on their positions."""
    sources = select(positions(x)).reshape([-1])
    zeros = x.op.full([count_of(x)], 0, widened(g).dtype)
    return scatter_elements(zeros, sources, g.reshape([-1]), 0).reshape_as(x)


def addressed_rows(op: Builder, x: Expr, indices: Expr, batch_dims: int = 0) -> tuple[list[Dim], Expr]:
    """Return the shape of `x` as a matrix, and the rows of it that the tuples in `indices` stand for."""
    depth = size_along(indices, -1)
    # Where the tuples' length is only known at run time, each entry is a row.
    split = batch_dims + depth if isinstance(depth, int) else x.rank
    leading, trailing = x.shape[:split], x.shape[split:]
    if isinstance(depth, int) and depth and indices.facts.shape is not None:
        # By arithmetic, because numbering all rows in each step of a loop would take quadratic time.
        batches, sizes = prod(leading[:batch_dims]), leading[batch_dims:]
        tuples = indices.reshape([batches, prod(indices.shape[batch_dims:-1]), depth]) % op.pack(sizes)
        rows = (tuples * op.pack(prod(sizes[i + 1 :]) for i in range(depth))).sum(2)
        rows = rows + (op.arange(batches) * prod(sizes)).unsqueeze(1) if batch_dims else rows
        return [prod(leading), prod(trailing)], rows.reshape([-1])
    numbers = op.arange(prod(leading)).reshape(leading)
    return [prod(leading), prod(trailing)], op.GatherND(numbers, indices, batch_dims=batch_dims).reshape([-1])


@vjp("Gather", selects=True)
def gather(s: Site, g: Expr, x: Expr, indices: Expr, *, axis: int = 0) -> Grads:
    if x.facts.shape is None:
        yield x, scatter_traced(x, g, lambda numbers: s.op.Gather(numbers, indices, axis=axis))
    # The product would carry an infinite gradient into the other rows as NaN.
    elif axis % x.rank == 0 and _is_short_table(x) and not (s.unbounded or _is_run(indices)):
        rows, count = x.shape[0], count_of(indices)
        one_hot = s.op.arange(rows).unsqueeze(1).equals(indices.reshape([count]).cast(INT64) % rows)
        yield x, one_hot.cast(g.dtype) @ g.reshape([count, x.shape[1]])
    else:
        yield x, scatter_add(x, indices, g, axis)


def _is_short_table(x: Expr) -> bool:
    shape = x.facts.static_shape
    return shape is not None and len(shape) == 2 and 0 < shape[0] <= min(shape[1], _FEW_ROWS)


@vjp("GatherElements", selects=True)
def gather_elements(s: Site, g: Expr, x: Expr, indices: Expr, *, axis: int = 0) -> Grads:
    yield x, scatter_elements(s.op.zeros_like(x, widened(g).dtype), indices, g, axis)


@vjp("GatherND", selects=True)
def gather_nd(s: Site, g: Expr, x: Expr, indices: Expr, *, batch_dims: int = 0) -> Grads:
    if x.facts.shape is None:
        yield x, scatter_traced(x, g, lambda numbers: s.op.GatherND(numbers, indices, batch_dims=batch_dims))
    else:
        matrix, rows = addressed_rows(s.op, x, indices, batch_dims)
        yield x, _scatter_add(matrix, rows, g, 0).reshape_as(x)


@vjp("TopK", selects=True)
def top_k(s: Site, g: Expr, x: Expr, k: Expr, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Grads:
    yield x, s.op.ScatterElements(s.op.zeros_like(x), s.output(1), g, axis=axis)


@vjp("Unique")
def unique(s: Site, g: Expr, x: Expr, *, axis: int | None = None, sorted: int = 1) -> Grads:
    # Of equal entries, the first gets the gradient.
    yield x, _scattered_back(x, g, axis, lambda _: s.output(1))


@vjp("Compress", selects=True)
def compress(s: Site, g: Expr, x: Expr, condition: Expr, *, axis: int | None = None) -> Grads:
    # OpenVINO loses the rank of a Compress. onnxruntime takes a condition of any rank as a vector.
    condition = condition if condition.facts.rank == 1 else condition.reshape([-1])
    yield x, _scattered_back(x, g, axis, lambda size: s.op.NonZero(condition.slice(0, 0, size)).reshape([-1]))


def _scattered_back(x: Expr, g: Expr, axis: int | None, indices: Callable[[Dim], Expr]) -> Expr:
    """Undo a choice of distinct slices along `axis` or, without one, of entries."""
    size = count_of(x) if axis is None else size_along(x, axis)
    result = scatter_distinct(size, indices(size), g, axis or 0)
    return result.reshape_as(x) if axis is None else result
