"""Convolution algorithms over an `ImageMatrix`, chosen by shape: im2col, Winograd, bands or the native Conv.

They and max pooling are written in operators whose gradients are as fast as they are.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.passes.conv_layout.equal_maxima import exact_where, may_tie
from onnx_autodiff.passes.conv_layout.im2col import TapTable, im2col, window_max
from onnx_autodiff.passes.conv_layout.image_matrix import ImageMatrix, known, per_channel
from onnx_autodiff.passes.conv_layout.winograd import best_tile, by_tiles
from onnx_autodiff.rules.image.windows import Axis, Windows

# From the images, the weights and the bias. The last argument asks for channels last, where that is free.
Algorithm = Callable[[ImageMatrix, Expr, Expr | None, bool], ImageMatrix]

# With fewer multiplications for each example, the extra nodes cost more than they save.
_FEWEST_PRODUCTS = 2**16
_FEWEST_FILTERS = 16
# Columns are saved for the backward pass, so they may be only this many times the input or the output.
_MOST_COPIES = 9 / 4
# A band's work for each entry grows with the height of the image.
_TALLEST_BAND = 64
# Bands and pools take nodes, and a pass over memory, for each tap along an axis.
_MOST_TAPS = 15
# The file holds the position of each tap of each window along an axis. Beyond this, the layer stays.
_LONGEST_TABLE = 2**13


def tap_table(axis: Axis) -> TapTable:
    taps, starts = np.arange(known(axis.kernel)) * axis.dilation, np.arange(known(axis.count)) * axis.stride
    return TapTable(known(axis.size), taps[:, None] + starts + known(axis.skipped - axis.before))


def _has_short_tables(windows: Windows) -> bool:
    return all(max(known(x.kernel) * known(x.count), known(x.size)) <= _LONGEST_TABLE for x in windows)


def best_algorithm(batch: int, channels: int, filters: int, group: int, windows: Windows) -> Algorithm | None:
    """Return the algorithm for this convolution, or None if the runtime's own kernel is best."""
    if not _has_short_tables(windows):
        return None
    down, across = map(tap_table, windows)
    pixels, depth = down.count * across.count, channels // group * down.taps * across.taps
    if pixels * depth * filters < _FEWEST_PRODUCTS or filters < _FEWEST_FILTERS:
        return None
    if group > 1:
        small = max(down.size, down.count) <= _TALLEST_BAND and across.taps <= _MOST_TAPS
        if not (group == channels == filters and small and across.inside.any(1).all()):
            return None
        return lambda x, w, bias, _: by_bands(x, w, down, across, windows.strides[1]).plus(bias)
    plain = windows.kernel == [3, 3] and windows.strides == windows.dilations == [1, 1]
    plain = plain and all(table.inside[1].all() for table in (down, across))
    if plain and channels >= _FEWEST_FILTERS and (tile := best_tile(batch, down.count, across.count)):
        return lambda x, w, bias, _: by_winograd(windows, tile, x, w).plus(bias)
    images = max(channels * down.size * across.size, filters * pixels)
    if pixels * depth > _MOST_COPIES * images and batch * pixels > filters:
        return functools.partial(by_native_conv, windows)
    return functools.partial(by_im2col, down, across)


def by_winograd(windows: Windows, tile: int, x: ImageMatrix, w: Expr) -> ImageMatrix:
    """Convolve by Winograd. The native Conv gives the forward value where rounding could break a tie."""
    down, across = map(tap_table, windows)
    y = by_tiles(x, w, down, across, tile)
    return y.with_matrix(
        exact_where(may_tie(x, w), lambda: by_native_conv(windows, x, w, None, True).matrix, y.matrix)
    )


def by_native_conv(
    windows: Windows, x: ImageMatrix, w: Expr, bias: Expr | None, channels_last: bool
) -> ImageMatrix:
    """Convolve with the runtime's own Conv. Beside so many taps, changing the layout costs little."""
    y = windows.convolve(x.images(), w, strides=windows.strides, dilations=windows.dilations)
    return ImageMatrix.of(y, channels_last).plus(bias)


def by_im2col(
    down: TapTable, across: TapTable, x: ImageMatrix, w: Expr, bias: Expr | None, channels_last: bool
) -> ImageMatrix:
    """Convolve by im2col and one Gemm, with the columns in the order that the weights already have."""
    taps, pixels, filters = down.taps * across.taps, down.count * across.count, w.shape[0]
    if not all(np.array_equal(table.positions, [range(table.size)]) for table in (down, across)):
        columns = im2col(x.by_pixel(), down, across)
        if taps > 1:
            columns = columns.reshape([taps, x.batch * (pixels * x.channels)]).mT
        x = x.resized(columns, down.count, across.count, x.channels * taps, channels_last=True)
    kernel, offset = (
        w.reshape([filters, x.channels]),
        None if bias is None else per_channel(bias, channels_last),
    )
    if channels_last:
        y = w.op.Gemm(x.matrix, kernel, offset, transA=int(not x.channels_last), transB=1)
    else:
        y = w.op.Gemm(kernel, x.matrix, offset, transB=int(x.channels_last))
    return ImageMatrix(y, x.batch, x.height, x.width, channels_last)


def by_bands(x: ImageMatrix, w: Expr, down: TapTable, across: TapTable, stride: int) -> ImageMatrix:
    """Convolve depthwise: each kernel column is a banded (Toeplitz) matrix that multiplies its channel.

    That is more arithmetic than needed, but all of it is in matrix products. Their results are shifted
    sideways and added.
    """
    op, channels, width = w.op, x.channels, math.ceil(across.size / stride)
    phases = _phases(x, stride)
    selected = op.constant(down.positions[:, :, None].astype(np.int64)).equals(op.arange(down.size))
    diagonals = selected.cast(w.dtype).reshape([down.taps, down.count * down.size])
    terms = []
    for column, first in zip(_split(w, across.taps, axis=3), across.positions[:, 0].tolist(), strict=True):
        shift, phase = divmod(first, stride)
        band = (column.reshape([channels, down.taps]) @ diagonals).reshape([channels, down.count, down.size])
        term = band @ phases[phase]
        if any(margins := (-shift, across.count - width + shift)):
            # onnxruntime crops ten times as fast along the last axis as along any other.
            before, after = (x.batch * margin for margin in margins)
            term = op.Pad(term, [0, 0, before, 0, 0, after])
        terms.append(term)
    return x.resized(functools.reduce(operator.add, terms), down.count, across.count, channels, False)


def _phases(x: ImageMatrix, stride: int) -> list[Expr]:
    """Return every `stride`th column from each start, as `[channels, height, columns * batch]`."""
    image, width = x.with_layout(False).matrix, math.ceil(x.width / stride)
    if missing := width * stride - x.width:
        image = image.reshape([x.channels, x.height, x.width, x.batch])
        image = image.op.Pad(image, [0, 0, 0, 0, 0, 0, missing, 0])
    parts = _split(image.reshape([x.channels * x.height * width, stride, x.batch]), stride, axis=1)
    return [part.reshape([x.channels, x.height, x.batch * width]) for part in parts]


def _split(x: Expr, count: int, axis: int) -> list[Expr]:
    return [x] if count == 1 else x.op.multi("Split", count, x, [1] * count, axis=axis)


def max_pool(x: ImageMatrix, windows: Windows) -> ImageMatrix | None:
    """Return a separable max pool, or None.

    Rows and then columns give the same first winner in fewer steps.
    """
    if not _has_short_tables(windows) or max(map(known, windows.kernel)) > _MOST_TAPS:
        return None
    down, across = map(tap_table, windows)
    if max(windows.dilations) > 1 or not all(table.inside.any(0).all() for table in (down, across)):
        return None
    y = window_max(x.by_pixel(), TapTable.unchanged(down.size), across)
    y = window_max(y, down, TapTable.unchanged(across.count))
    return x.resized(y, down.count, across.count, x.channels, channels_last=True)
