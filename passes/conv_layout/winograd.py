"""Winograd's minimal filtering (Lavin and Gray, 2016), for 3 x 3 convolutions with a stride of 1.

A tile of m x m outputs takes (m + 2) ** 2 products for each pair of channels, in place of 9 * m * m.
The gradients are the transposes of these steps, and save as much.
"""

from __future__ import annotations

import math

import numpy as np

from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.conv_layout.im2col import TapTable, im2col
from onnx_autodiff.passes.conv_layout.image_matrix import ImageMatrix, known, likely

# Where the polynomials are evaluated, besides infinity, by tile size. These round better than 0, 1 and 2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# What it costs to make, pack and transform back one weight, counted in rows that it multiplies.
_WEIGHT_COST = 60
_PLAIN_WEIGHT_COST = 13


def best_tile(batch: int, height: int, width: int) -> int | None:
    """Return the cheapest tile for an output of this size, unless the plain sum is cheaper still."""

    def cost(tile: int) -> int:
        tiles = batch * math.ceil(height / tile) * math.ceil(width / tile)
        return (tile + 2) ** 2 * (tiles + _WEIGHT_COST)

    tile = min(_POINTS, key=cost)
    return tile if cost(tile) < 9 * (batch * height * width + _PLAIN_WEIGHT_COST) else None


def _powers(tile: int, terms: int) -> Array:
    """Return the Vandermonde matrix that evaluates a polynomial of `terms` coefficients at each point."""
    return np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])


def _on_both_axes(matrix: Array, x: Expr) -> Expr:
    """Transform the two leading axes of `x`. One axis after the other takes half the time of both at once."""
    after, before = matrix.shape
    rest, left = x.shape[2], x.op.constant(matrix, x.dtype)
    return left @ (left @ x.reshape([before, rest * before])).reshape([after, before, rest])


def _tiled(table: TapTable, tile: int) -> TapTable:
    return TapTable(table.size, np.arange(tile + 2)[:, None] + table.positions[0, ::tile])


def by_tiles(x: ImageMatrix, w: Expr, down: TapTable, across: TapTable, tile: int) -> ImageMatrix:
    """Return the convolution of `x` with `w`, by Winograd's F(tile x tile, 3 x 3)."""
    op, span, filters, channels = w.op, tile + 2, known(w.shape[0]), x.channels
    rows, columns = _tiled(down, tile), _tiled(across, tile)
    count = rows.count * columns.count
    tiles = im2col(x.by_pixel(), rows, columns).reshape([span, span, x.batch * (count * channels)])
    image = _on_both_axes(np.linalg.inv(_powers(tile, span)).T, tiles)
    image = image.reshape([span**2, x.batch * count, channels])
    evaluation = op.constant(np.kron(_powers(tile, 3), _powers(tile, 3)), w.dtype)
    kernel = evaluation @ w.transpose([2, 3, 0, 1]).reshape([9, filters * channels])
    kernel = kernel.reshape([span**2, filters, channels])
    # onnxruntime repacks the right operand of each product, so that should be the smaller one.
    products = (kernel @ image.mT).mT if likely(x.batch) * count < filters // 2 else image @ kernel.mT
    y = _on_both_axes(_powers(tile, tile).T, products.reshape([span, span, x.batch * (count * filters)]))
    y = y.reshape([tile, tile, rows.count, columns.count, x.batch * filters]).transpose([2, 0, 3, 1, 4])
    y = y.reshape([rows.count * tile, columns.count * tile, x.batch * filters])
    if down.count % tile or across.count % tile:
        y = op.Slice(y, [0, 0], [down.count, across.count], [0, 1])
    return x.resized(y, down.count, across.count, filters, channels_last=True)
