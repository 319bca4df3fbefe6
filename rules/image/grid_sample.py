"""GridSample, and AffineGrid, which makes its grids."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Grads, decomposition, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr, prod, widened
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.image.interpolation import (
    Taps,
    as_float,
    clamped,
    cubic_taps,
    linear_taps,
    row_numbers,
    weighted_pixels,
)
from onnx_autodiff.rules.math.linalg import as_rows
from onnx_autodiff.rules.tensor.index import scatter_slices


@decomposition("GridSample")
def interpolating_grid_sample(
    op: Builder,
    node: ir.Node,
    x: Expr,
    grid: Expr,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Expr | None:
    if mode == "nearest":
        return None

    def taps(position: Expr, length: Dim) -> Taps:
        if mode in ("linear", "bilinear"):
            return linear_taps(_padded(position, length, padding_mode, align_corners))
        if mode not in ("cubic", "bicubic"):
            raise Unsupported(f"the standard has no mode '{mode}'; use nearest, linear or cubic")
        pixels, weights = cubic_taps(position)
        return Taps(
            _padded(pixels.cast(position.dtype), length, padding_mode, align_corners).cast(INT64), weights
        )

    axes = [taps(position, length) for position, length in _positions(x, grid, align_corners)]
    points = weighted_pixels(widened(x), op.arange(x.shape[0]).unsqueeze(1), axes).sum(0)
    return points.mT.reshape([*x.shape[:2], *grid.shape[1:-1]]).cast(x.dtype)


@vjp("GridSample", reduces=True)
def nearest_grid_sample(
    s: Site, g: Expr, x: Expr, grid: Expr, *, mode: str, padding_mode: str = "zeros", align_corners: int = 0
) -> Grads:
    s.treat_as_constant(grid, "in nearest mode, it is constant in its grid between jumps")
    if not s.needs(x):
        return
    op, (count, channels, *lengths) = s.op, x.shape
    pixels = [
        _padded(op.Round(position), length, padding_mode, align_corners).cast(INT64)
        for position, length in _positions(x, grid, align_corners)
    ]
    rows = row_numbers(x, op.arange(count).unsqueeze(1), pixels)
    updates, total = as_rows(g.move_axis(1, -1)), prod([count, *lengths])
    sums = scatter_slices(
        op.full([total + 1, channels], 0, g.dtype), rows.reshape(updates.shape[:1]), updates, 0
    )
    yield x, sums.slice(0, 0, total).reshape([count, *lengths, channels]).move_axis(-1, 1)


def _positions(x: Expr, grid: Expr, align_corners: int) -> list[tuple[Expr, Dim]]:
    """Return, for each spatial axis of `x`, the grid in pixels as [images, points], and the axis's length."""
    lengths = x.shape[2:]
    points = widened(grid).reshape([x.shape[0], prod(grid.shape[1:-1]), len(lengths)])
    found = []
    for axis, length in enumerate(lengths):
        # A grid lists the last axis first.
        shifted = points.take(len(lengths) - 1 - axis, 2) + 1
        if align_corners:
            found.append((shifted / 2 * as_float(length - 1, points), length))
        else:
            found.append(((shifted * as_float(length, points) - 1) / 2, length))
    return found


def _padded(position: Expr, length: Dim, padding_mode: str, align_corners: int) -> Expr:
    """Return the position whose value the padding repeats at `position`."""
    if padding_mode == "zeros":
        return position
    if padding_mode == "reflection":
        op, margin = position.op, 0 if align_corners else 0.5
        period = as_float(2 * op.maximum(length - 1 if align_corners else length, 1), position)
        distance = position + margin
        turns = op.Round(distance / period).cast(INT64).cast(position.dtype)
        position = op.Abs(distance - turns * period) - margin
    return clamped(position, length)


@vjp("AffineGrid", reduces=True)
def affine_grid(s: Site, g: Expr, theta: Expr, size: Expr, *, align_corners: int = 0) -> Grads:
    op, (count, *lengths, _) = s.op, g.shape
    rank, points = len(lengths), prod(lengths)
    # In half precision, onnxruntime's AffineGrid fails on a batch of one.
    identity = op.constant(np.eye(rank, rank + 1)[None], widened(g).dtype)
    plain = op.AffineGrid(identity, [1, 1, *lengths], align_corners=align_corners).reshape([points, rank])
    homogeneous = op.concat([plain.cast(g.dtype), op.full([points, 1], 1, g.dtype)], 1)
    yield theta, (g.reshape([count, points, rank]).mT @ homogeneous).shaped_as(theta)
