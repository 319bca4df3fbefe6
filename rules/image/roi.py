"""Pooling over regions of interest.

Each bin pools a rectangle of samples. Their number differs from bin to bin, so all samples form one flat
list, and the memory needed follows the boxes' total area and not the largest one's.
"""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition
from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr, prod, widened
from onnx_autodiff.rules.image.interpolation import (
    as_float,
    clamped,
    linear_taps,
    pixel_rows,
    row_numbers,
    weighted_pixels,
    with_zero_row,
)
from onnx_autodiff.rules.tensor.index import scatter_slices


class Samples(NamedTuple):
    """Each vector has an entry for each sample, and each list has a vector for height and one for width."""

    # Boxes, and a box's bins down and across.
    layout: tuple[Dim, ...]
    bin: Expr
    box: Expr
    bin_in_box: list[Expr]
    sample_in_bin: list[Expr]

    def as_output(self, pooled: Expr) -> Expr:
        return pooled.reshape([*self.layout, pooled.shape[1]]).move_axis(-1, 1)


def _samples(heights: Expr, widths: Expr) -> Samples:
    """List the samples of bins whose sizes are given as [boxes, bins along that axis]."""
    op, layout = heights.op, (*heights.shape, widths.shape[1])

    def present(counts: Expr) -> Expr:
        return op.arange(op.maximum(counts.reduce("ReduceMax"), 0)) < counts.unsqueeze(2)

    listed = op.NonZero(present(heights).unsqueeze([2, 4]) & present(widths).unsqueeze([1, 3]))
    box, row, column, down, across = (listed.take(axis) for axis in range(5))
    return Samples(layout, (box * layout[1] + row) * layout[2] + column, box, [row, column], [down, across])


def _first_maxima(values: Expr, samples: Samples) -> Expr:
    """Return each bin's largest row of `values`, channel by channel, or 0 for an empty bin."""
    op, shape, count = values.op, [prod(samples.layout), values.shape[1]], values.shape[0]
    bins = samples.bin.unsqueeze(1).expand_as(values)
    peaks = op.ScatterElements(op.full(shape, -float("inf"), values.dtype), bins, values, reduction="max")
    candidates = op.where(values < peaks.take(samples.bin), count, op.arange(count).unsqueeze(1))
    winners = op.ScatterElements(op.tensor(count).expand(shape), bins, candidates, reduction="min")
    return op.GatherElements(with_zero_row(values), winners).sized(shape)


@decomposition("RoiAlign")
def roi_align(
    op: Builder,
    node: ir.Node,
    x: Expr,
    rois: Expr,
    batch_indices: Expr,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Expr:
    centred, boxes = coordinate_transformation_mode == "half_pixel", rois.shape[0]
    # A box is x1, y1, x2, y2.
    corners = widened(rois) * spatial_scale - (0.5 if centred else 0)
    starts, bin_sizes, counts, sizes = [], [], [], []
    for column, bins in (1, output_height), (0, output_width):
        starts.append(corners.take(column, 1))
        extent = corners.take(column + 2, 1) - starts[-1]
        bin_sizes.append((extent if centred else op.Clip(extent, 1)) / bins)
        adaptive = op.Ceil(bin_sizes[-1]).cast(INT64)
        counts.append(op.full([boxes], sampling_ratio, INT64) if sampling_ratio > 0 else adaptive)
        sizes.append(counts[-1].unsqueeze(1).expand([boxes, bins]))
    samples = _samples(*sizes)
    image, axes = batch_indices.take(samples.box), []
    for axis, length in enumerate(x.shape[2:]):
        start, size, count = (
            of[axis].cast(corners.dtype).take(samples.box) for of in (starts, bin_sizes, counts)
        )
        bin_start = start + samples.bin_in_box[axis].cast(size.dtype) * size
        position = bin_start + (samples.sample_in_bin[axis].cast(size.dtype) + 0.5) * size / count
        image = op.where((position < -1) | (position > as_float(length, position)), -1, image)
        axes.append(linear_taps(clamped(position, length)))
    terms = weighted_pixels(widened(x), image, axes)
    pooled = (
        _largest_terms(terms, samples) if mode == "max" else _means(terms, samples, counts[0] * counts[1])
    )
    return samples.as_output(pooled).cast(x.dtype)


def _means(terms: Expr, samples: Samples, counts: Expr) -> Expr:
    weighted = terms.sum(0) / counts.cast(terms.dtype).take(samples.box).unsqueeze(1)
    zeros = terms.op.full([prod(samples.layout), weighted.shape[1]], 0, weighted.dtype)
    return scatter_slices(zeros, samples.bin, weighted, 0)


def _largest_terms(terms: Expr, samples: Samples) -> Expr:
    """Return the max mode's result: the largest weighted pixel, and not the largest interpolated value."""
    largest = terms.op.GatherElements(terms, terms.op.ArgMax(terms, axis=0))
    return _first_maxima(largest.reshape(terms.shape[1:]), samples)


@decomposition("MaxRoiPool")
def max_roi_pool(
    op: Builder, node: ir.Node, x: Expr, rois: Expr, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Expr:
    # A box is its image, then x1, y1, x2, y2. Halves round away from zero.
    scaled = widened(rois) * spatial_scale
    corners = (scaled + op.Sign(scaled) * 0.5).cast(INT64)
    firsts, sizes = [], []
    for column, bins, length in zip((2, 1), pooled_shape, x.shape[2:], strict=True):
        start = corners.take([column], 1)
        extent = op.Max(corners.take([column + 2], 1) - start + 1, 1)
        edges = op.arange(bins + 1).cast(scaled.dtype) * (extent.cast(scaled.dtype) / bins)
        first, end = (
            op.Clip(start + edge.cast(INT64), 0, length)
            for edge in (op.Floor(edges.slice(1, 0, bins)), op.Ceil(edges.slice(1, 1)))
        )
        firsts.append(first.reshape([rois.shape[0] * bins]))
        sizes.append((end - first).sized([rois.shape[0], bins]))
    samples = _samples(*sizes)
    pixels = [
        first.take(samples.box * bins + samples.bin_in_box[axis]) + samples.sample_in_bin[axis]
        for axis, (first, bins) in enumerate(zip(firsts, pooled_shape, strict=True))
    ]
    rows = row_numbers(x, rois.take(0, 1).cast(INT64).take(samples.box), pixels)
    return samples.as_output(_first_maxima(pixel_rows(widened(x)).take(rows), samples)).cast(x.dtype)
