"""The gradient of a convolution's weights: one general form, and faster ones for common shapes.

Each takes the image `x` and the windows' gradient `g`, and gives `[filters, channels / group, *kernel]`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from onnx_autodiff.compiler.build.expr import FLOAT, INT64, Builder, Dim, Expr, prod
from onnx_autodiff.rules.image.windows import Axis, Windows, crop, pad

# Gathered columns are at most this many times the image, and this many entries as far as sizes are known.
_MOST_COPIES = 9
_MOST_COLUMN_ENTRIES = 2**26
# With fewer channels, Gather copies runs that are too short to pay.
_FEWEST_CHANNELS = 8
# The banded form's work for each entry grows with the width of the image.
_WIDEST_BAND = 128
_WIDEST_BAND_AGAINST_DOTS = 20
# Each dot product is a node.
_MOST_DOTS = 49
# Indices that a runtime works out once and keeps. It takes several times their size to do so.
_MOST_FOLDED = 2**20


def weight_gradient(x: Expr, g: Expr, windows: Windows, group: int) -> Expr:
    if group == 1 and all(width == 1 for width in windows.kernel):
        return pointwise(x, g, windows)
    if group == 1 and _im2col_pays(x, windows):
        return by_im2col(x, g, windows)
    depthwise = x.shape[1] == g.shape[1] == group
    if depthwise and _bands_pay(windows):
        return by_bands(x, g, windows)
    if depthwise and _dots_pay(windows):
        return by_dots(x, g, windows)
    # As a convolution, this gradient has `g` for its kernel.
    is_refused = x.op.context.quirks.conv_needs_static_kernel and g.facts.static_shape is None
    if is_refused and isinstance(prod(windows.kernel), int):
        return by_batch_last_im2col(x, g, windows, group)
    return by_convolution(x, g, windows, group)


def by_batch_last_im2col(x: Expr, g: Expr, windows: Windows, group: int) -> Expr:
    """Return the gradient by im2col with the batch last, so that each copy is a run of the batch's length.

    Any group will do. The taps go a few at a time, which bounds the memory.
    """
    op, (batch, channels), filters = x.op, x.shape[:2], g.shape[1]
    taps, depth = prod(windows.kernel), prod(windows.counts) * batch
    assert isinstance(taps, int)
    image = _batch_last(windows.flat_padded(x))
    rows = _batch_last(g).reshape([group, filters // group, depth])
    # Each window's first tap, and the first window's taps. A table of all their sums could be huge.
    corners = _flat_positions(op, windows, [(axis.count, axis.stride) for axis in windows])
    offsets = _flat_positions(op, windows, [(axis.kernel, axis.dilation) for axis in windows])
    if isinstance(pixels := prod(windows.counts), int) and pixels * taps > _MOST_FOLDED:
        # Nor may the runtime fold it when it loads the model, so it depends on the input's size.
        offsets = offsets + op.Size(image).cast(FLOAT).equals(-1).cast(INT64)
    parts = []
    most = max(_MOST_COPIES * math.prod(windows.strides), math.isqrt(taps))
    most = min(most, _taps_that_fit(x, windows) or 1)
    for start in range(0, taps, most):
        count = min(most, taps - start)
        columns = image.take(offsets.slice(0, start, start + count).unsqueeze(1) + corners, axis=1)
        product = rows @ columns.reshape([group, channels // group * count, depth]).mT
        parts.append(product.reshape([filters, channels // group, count]))
    return op.concat(parts, axis=2).reshape([filters, channels // group, *windows.kernel])


def _flat_positions(op: Builder, windows: Windows, along: Sequence[tuple[Dim, int]]) -> Expr:
    """Return a grid in the flattened padded image, from the count and the step of each axis."""
    grids = [op.arange(count) * step for count, step in along]
    flat = grids[0]
    for axis, grid in zip(windows.axes[1:], grids[1:], strict=True):
        flat = ((flat * axis.padded_size).unsqueeze(1) + grid).reshape([-1])
    return flat


def _batch_last(x: Expr) -> Expr:
    """Return `x` as `[channels, pixels, batch]`."""
    (batch, channels), pixels = x.shape[:2], prod(x.shape[2:])
    return x.reshape([batch, channels * pixels]).mT.reshape([channels, pixels, batch])


def by_convolution(x: Expr, g: Expr, windows: Windows, group: int) -> Expr:
    """Return the gradient in the general way: `g` slides over `x` as a kernel, with the batch as channels."""
    batch, channels, *spatial = x.shape
    if group == 1:
        images = x.move_axis(1, 0)
    else:
        grouped = x.reshape([batch, group, channels // group, *spatial])
        images = grouped.transpose([2, 1, 0, *range(3, grouped.rank)])
        images = images.reshape([channels // group, group * batch, *spatial])
    # Through a Reshape, or onnxruntime takes a Pad that made `g` for the image's, and then fails to load.
    flat = g.reshape([*g.shape[:2], 1, 1, 1, prod(g.shape[2:])]).move_axis(1, 0)
    kernel = flat.reshape([g.shape[1], batch, *g.shape[2:]])
    sums = windows.convolve(images, kernel, strides=windows.dilations, dilations=windows.strides, group=group)
    # Entries that no window reached leave room for taps that the kernel does not have.
    return crop(sums, [0] * len(windows), windows.kernel).move_axis(1, 0)


def pointwise(x: Expr, g: Expr, windows: Windows) -> Expr:
    """Return the gradient of a 1 x 1 convolution, which is a matrix product over the channels."""
    x = windows.padded(x)
    if max(windows.strides) > 1:
        ends = [axis.extent for axis in windows]
        x = x.op.Slice(x, [0] * len(windows), ends, list(range(2, x.rank)), windows.strides)
    pixels, entries = prod(windows.counts), g.shape[1] * x.shape[1]
    if isinstance(pixels, int) and isinstance(entries, int) and entries <= pixels:
        # Summing a small product for each example costs less than transposing large images.
        product = (g.reshape([*g.shape[:2], pixels]) @ x.reshape([*x.shape[:2], pixels]).mT).sum(0)
    else:
        product = x.op.Gemm(_by_channel(g, pixels), _by_channel(x, pixels), transB=1)
    return product.unsqueeze(range(2, x.rank))


def _by_channel(x: Expr, pixels: Dim) -> Expr:
    return x.move_axis(1, 0).reshape([x.shape[1], x.shape[0] * pixels])


def _im2col_pays(x: Expr, windows: Windows) -> bool:
    channels, taps = x.shape[1], prod(windows.kernel)
    if not isinstance(channels, int) or not isinstance(taps, int):
        return False
    most = min(_MOST_COPIES * math.prod(windows.strides), _taps_that_fit(x, windows))
    return channels >= _FEWEST_CHANNELS and taps <= most


def _taps_that_fit(x: Expr, windows: Windows) -> int:
    known = math.prod(n for n in (*x.shape[:2], *windows.counts) if isinstance(n, int))
    return _MOST_COLUMN_ENTRIES // max(known, 1)


def by_im2col(x: Expr, g: Expr, windows: Windows) -> Expr:
    """Return the gradient by im2col with the channels last, so that one Gemm sums over all windows."""
    (batch, channels), filters = x.shape[:2], g.shape[1]
    rows = batch * prod(windows.counts)
    columns = windows.flat_padded(x).mT.take(windows.taps(x.op), axis=1)
    columns = columns.reshape([rows, prod(windows.kernel) * channels])
    product = _by_channel(g, prod(windows.counts)) @ columns
    return product.reshape([filters, *windows.kernel, channels]).move_axis(-1, 1)


def _bands_pay(windows: Windows) -> bool:
    width = windows.axes[-1].padded_size
    if len(windows) != 2 or not isinstance(width, int) or not isinstance(windows.kernel[0], int):
        return False
    return width <= (_WIDEST_BAND_AGAINST_DOTS if _dots_pay(windows) else _WIDEST_BAND)


def by_bands(x: Expr, g: Expr, windows: Windows) -> Expr:
    """Return a 2-D depthwise gradient: every column of `g` times every column of `x`, summed along bands.

    That is more arithmetic than needed, but all of it is in matrix products.
    """
    op, (batch, channels), (down, across) = x.op, x.shape[:2], windows
    depth = batch * down.count
    rows = windows.padded(x).transpose([1, 0, 2, 3]).take(down.taps(op), axis=2)
    rows = rows.reshape([channels, depth, down.kernel * across.padded_size])
    products = g.transpose([1, 0, 2, 3]).reshape([channels, depth, across.count]).mT @ rows
    per_column = down.kernel * across.padded_size
    band = (op.arange(across.count) * per_column).unsqueeze(1) + across.taps(op)
    band = band.unsqueeze(1) + (op.arange(down.kernel) * across.padded_size).unsqueeze(1)
    gathered = products.reshape([channels, across.count * per_column]).take(band, axis=1)
    return gathered.sum(1, keepdims=True)


def _dots_pay(windows: Windows) -> bool:
    taps = prod(windows.kernel)
    return isinstance(taps, int) and taps <= _MOST_DOTS and max(windows.strides) == 1


def by_dots(x: Expr, g: Expr, windows: Windows) -> Expr:
    """Return a depthwise gradient for a stride of 1: one dot product for each tap and channel.

    `x` is shifted along the last axis and `g` along the others, so that taps share their copies.
    """
    (batch, channels), (*outer, last) = x.shape[:2], windows
    flat = [channels, 1, prod([batch, last.count, *(axis.padded_size for axis in outer)])]
    x, g = windows.padded(x.move_axis(1, 0)), g.move_axis(1, 0)
    columns = [x.slice(-1, start, start + last.count).reshape(flat).mT for start in _offsets(last)]
    dots = []
    for shifts in itertools.product(*map(_offsets, outer)):
        rest = [_offsets(axis)[-1] - shift for axis, shift in zip(outer, shifts, strict=True)]
        row = pad(g, [*shifts, 0], [*rest, 0]).reshape(flat)
        dots += [row @ column for column in columns]
    return x.op.concat(dots, axis=2).reshape([channels, 1, *windows.kernel])


def _offsets(axis: Axis) -> range:
    assert isinstance(axis.kernel, int)
    return range(0, axis.kernel * axis.dilation, axis.dilation)
