"""Pools, MaxUnpool, and LRN, which pools across channels."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import FLOAT, INT64, Builder, Expr, prod, widened
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.rules.image.windows import Axis, Windows, sliding, with_rank
from onnx_autodiff.rules.tensor.index import count_of, scatter_elements, zero_pad


@vjp("MaxPool", selects=True)
def max_pool(
    s: Site,
    g: Expr,
    x: Expr,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Grads:
    x = with_rank(x, len(kernel_shape) + 2)
    if s.context.quirks.max_pool_lacks_indices:
        layout = {"strides": strides or (), "dilations": dilations or (), "pads": pads or ()}
        yield x, _to_first_maxima(s, x, *_pooled(g, x, kernel_shape, auto_pad=auto_pad, **layout))
        return
    winners = s.output(1).reshape([-1])
    if storage_order:
        winners = _row_major(winners, x)
    g = g.reshape([-1])
    if max(dilations or [1]) > 1 and (any(pads or ()) or auto_pad.startswith("SAME")):
        # A dilated window can step over every entry. It then gives the lowest float, and a stray index.
        found = s.y.reshape([-1]) > float(g.dtype.min)
        g, winners = s.mask(g, found), winners * found.cast(INT64)
    # MaxUnpool would overwrite where windows overlap.
    zeros = s.op.full([count_of(x)], 0, g.dtype)
    yield x, scatter_elements(zeros, winners, g, axis=0).reshape_as(x)


def _to_first_maxima(s: Site, x: Expr, g: Expr, windows: Windows) -> Expr:
    """MaxPool's gradient without its indices, by one Gather an axis on the way in and out."""
    op, patches = s.op, x
    # By window and tap along each axis: 0 in the padding, and how many taps come earlier.
    inside, earlier = op.constant(1.0), op.constant(0.0)
    for i, axis in enumerate(windows):
        places = axis.taps(op) - axis.before + axis.skipped
        patches = patches.take(op.Clip(places, 0, axis.size - 1), 2 + 2 * i)
        inside = inside.unsqueeze([-2, -1]) * ((places >= 0) & (places < axis.size)).cast(FLOAT)
        earlier = earlier.unsqueeze([-2, -1]) * axis.kernel + op.arange(axis.kernel).cast(FLOAT)
    taps, wide = range(3, patches.rank, 2), widened(patches)
    top = op.where(inside > 0, wide, -math.inf).reduce("ReduceMax", taps, keepdims=True)
    ranked = wide.equals(top).cast(FLOAT) * ((prod(windows.kernel) - earlier) * inside)
    is_first = ranked.equals(op.Max(ranked.reduce("ReduceMax", taps, keepdims=True), 1))
    spread = s.mask(g.unsqueeze(taps), is_first)
    for i, axis in enumerate(windows, 2):
        spread = _fold(spread, axis, i)
    return spread.shaped_as(x)


def _fold(patches: Expr, axis: Axis, position: int) -> Expr:
    """Add up the taps that lie on each entry. `patches` has windows and taps at `position` and after it."""
    op, shape, taps = patches.op, patches.shape, axis.count * axis.kernel
    flat = zero_pad(patches.reshape([*shape[:position], taps, *shape[position + 2 :]]), {position: (0, 1)})
    # For each entry, the last window that starts at or before it, and as many earlier ones as may reach it.
    places = (op.arange(axis.size) + axis.before - axis.skipped).unsqueeze(1)
    window = places // axis.stride - op.arange((axis.kernel - 1) * axis.dilation // axis.stride + 1)
    offset = places - window * axis.stride
    tap = offset // axis.dilation
    is_hit = (places >= 0) & (window >= 0) & (window < axis.count)
    is_hit &= (tap < axis.kernel) & offset.equals(tap * axis.dilation)
    return flat.take(op.where(is_hit, window * axis.kernel + tap, taps), position).sum(position + 1)


def _row_major(indices: Expr, x: Expr) -> Expr:
    """Convert indices that count along the first spatial axis first."""
    spatial = x.shape[2:]
    result, rest = indices // prod(spatial), indices
    for size in spatial:
        result, rest = result * size + rest % size, rest // size
    return result


@vjp("MaxUnpool")
def max_unpool(
    s: Site,
    g: Expr,
    x: Expr,
    indices: Expr,
    output_shape: Expr | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Grads:
    op, g, targets = s.op, g.reshape([-1]), indices.reshape([-1])
    taken = g.take(targets)
    if any(
        width > stride for width, stride in zip(kernel_shape, strides or [1] * len(kernel_shape), strict=True)
    ):
        # Overlapping windows can share a winner, and only the value written last reaches the output.
        turns = op.arange(targets.shape[0])
        last = op.ScatterElements(op.zeros_like(g, INT64), targets, turns, reduction="max")
        taken = s.mask(taken, last.take(targets).equals(turns))
    yield x, taken.reshape_as(x)


@vjp("AveragePool")
def average_pool(
    s: Site,
    g: Expr,
    x: Expr,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Grads:
    g, windows = _pooled(
        g, x, kernel_shape, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad
    )
    inside = all(isinstance(axis.overhang, int) and axis.overhang <= 0 == axis.before for axis in windows)
    if inside:
        yield x, _add_to_entries(g * (1 / prod(kernel_shape)), windows)
        return
    scale = s.op.constant(1.0)
    if count_include_pad:
        # How much of the padding counts varies with the opset and the rounding, so the pool itself is asked.
        scale = s.op.AveragePool(s.op.full([1, 1, *windows.sizes], 1, FLOAT), **attribute_values(s.node))
    yield x, _add_to_entries(g * (scale / _entries_under(s.op, windows)).cast(g.dtype), windows)


def _pooled(g: Expr, x: Expr, kernel_shape: Sequence[int], **layout: Any) -> tuple[Expr, Windows]:
    g, x = (with_rank(tensor, len(kernel_shape) + 2) for tensor in (g, x))
    return g, sliding(x, g, kernel_shape, pool=True, **layout)


def _entries_under(op: Builder, windows: Windows) -> Expr:
    """Return how many taps of each window miss the padding, or 1 if none does."""
    counts = []
    for i, axis in enumerate(windows):
        starts = op.arange(axis.count) * axis.stride - axis.before + axis.skipped
        # How many taps lie before the first entry, and how many before the end.
        first, end = (
            op.Min((op.Max(limit - starts, 0) + (axis.dilation - 1)) // axis.dilation, axis.kernel)
            for limit in (0, axis.size)
        )
        hits = (end - first).cast(FLOAT)
        counts.append(hits.unsqueeze(range(1, len(windows) - i)))
    return op.Max(functools.reduce(operator.mul, counts), 1)


def _add_to_entries(g: Expr, windows: Windows) -> Expr:
    """Give each entry the sum of `g` over the windows that cover it."""
    batch, channels = g.shape[:2]
    images = g.reshape([batch * channels, 1, *windows.counts])
    spread = windows.spread(images, g.op.full([1, 1, *windows.kernel], 1, g.dtype))
    return spread.reshape([batch, channels, *windows.sizes])


@vjp("LpPool")
def lp_pool(
    s: Site,
    g: Expr,
    x: Expr,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Grads:
    g, windows = _pooled(
        g, x, kernel_shape, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad
    )
    yield x, _add_to_entries(_over_norm(s, g, p), windows).shaped_as(x) * _signed_power(x, p - 1)


@vjp("GlobalLpPool")
def global_lp_pool(s: Site, g: Expr, x: Expr, *, p: int = 2) -> Grads:
    yield x, _over_norm(s, g, p) * _signed_power(x, p - 1)


def _over_norm(s: Site, g: Expr, p: int) -> Expr:
    """Return `g / y ** (p - 1)`. Where the norm is 0 so are all its entries, and any finite number serves."""
    kept = s.mask(g, s.y > 0) if s.unbounded else g
    if p == 1:
        return kept
    norm = widened(s.y)
    return (widened(kept) / (norm + norm.equals(0).cast(norm.dtype)) ** (p - 1)).cast(g.dtype).shaped_as(g)


def _signed_power(x: Expr, exponent: int) -> Expr:
    if exponent == 0:
        # Sign would warn of its zero gradient in a second derivative, where zero is right.
        return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)
    return x**exponent if exponent % 2 else x.op.Abs(x) * x ** (exponent - 1)


@vjp("GlobalAveragePool")
def global_average_pool(s: Site, g: Expr, x: Expr) -> Grads:
    known = x.facts.shape is not None
    count = prod(x.shape[2:]) if known else s.op.Shape(x, start=2).reduce("ReduceProd")
    scale = 1 / max(count, 1) if isinstance(count, int) else (1 / count.cast(FLOAT)).cast(g.dtype)
    yield x, (g * scale).expand_as(x)


@vjp("GlobalMaxPool", selects=True)
def global_max_pool(s: Site, g: Expr, x: Expr) -> Grads:
    images = x.reshape([*x.shape[:2], prod(x.shape[2:])])
    first = s.op.ArgMax(images, axis=2)
    scattered = s.op.ScatterElements(s.op.zeros_like(images), first, g.reshape_as(first), axis=2)
    yield x, scattered.reshape_as(x)


@vjp("LRN")
def lrn(
    s: Site, g: Expr, x: Expr, *, size: int, alpha: float = 0.0001, beta: float = 0.75, bias: float = 1.0
) -> Grads:
    base = bias + alpha * _channel_mean(x**2, size, (size - 1) // 2)
    direct = g * base**-beta
    yield x, direct - (2 * alpha * beta) * x * _channel_mean(direct * x / base, size, size // 2)


def _channel_mean(x: Expr, size: int, before: int) -> Expr:
    """Return the mean of `size` channels, of which `before` precede each. Missing ones count as zeros."""
    op, (batch, channels), pixels = x.op, x.shape[:2], prod(x.shape[2:])
    # onnxruntime pools an empty tensor only if its first axis is the empty one.
    images = x.reshape(
        [batch * op.minimum(channels * pixels, 1), 1, *(op.maximum(n, 1) for n in (channels, pixels))]
    )
    pads = [before, 0, size - 1 - before, 0]
    return op.AveragePool(images, kernel_shape=[size, 1], pads=pads, count_include_pad=1).reshape_as(x)
