"""DeformConv, as an interpolation of its patches and a matrix product."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition
from onnx_autodiff.compiler.build.expr import Builder, Dim, Expr, prod, widened
from onnx_autodiff.rules.image.interpolation import linear_taps, weighted_pixels


@decomposition("DeformConv")
def deform_conv(
    op: Builder,
    node: ir.Node,
    x: Expr,
    w: Expr,
    offset: Expr,
    bias: Expr | None = None,
    mask: Expr | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Expr:
    count, channels, *lengths = x.shape
    filters, kernel, pixels, rank = w.shape[0], kernel_shape or w.shape[2:], offset.shape[2:], len(lengths)
    # Each offset group is an image of its own.
    images = widened(x).reshape([count * offset_group, channels // offset_group, *lengths])
    points = [images.shape[0], prod(kernel), prod(pixels)]
    shifts = widened(offset).reshape([*points[:2], rank, points[2]])

    def undeformed(axis: int) -> Expr:
        def along(sizes: Sequence[Dim], steps: Sequence[int]) -> Expr:
            ramp = op.arange(prod(sizes)) // prod(sizes[axis + 1 :]) % sizes[axis]
            return ramp * (steps[axis] if steps else 1)

        position = (
            along(kernel, dilations).unsqueeze(1) + along(pixels, strides) - (pads[axis] if pads else 0)
        )
        return position.cast(shifts.dtype).sized(points[1:])

    axes = [linear_taps(undeformed(axis) + shifts.take(axis, 2)) for axis in range(rank)]
    patches = weighted_pixels(images, op.arange(points[0]).unsqueeze([1, 2]), axes).sum(0).cast(x.dtype)
    if mask is not None:
        patches = patches * mask.reshape([*points, 1])
    depth = channels // group * points[1]
    columns = patches.move_axis(-1, 1).reshape([count, group, depth, points[2]])
    y = (w.reshape([group, filters // group, depth]) @ columns).reshape([count, filters, *pixels])
    return y if bias is None else y + bias.reshape([filters, *[1] * rank])
