"""Convolutions, and Col2Im. Conv and ConvTranspose are each other's gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import END, Dim, Expr
from onnx_autodiff.rules.image.conv_weights import weight_gradient
from onnx_autodiff.rules.image.windows import Axis, Windows, crop, sliding, with_rank
from onnx_autodiff.rules.nn.norm import channel_sum


@vjp("Conv", reduces=True)
def conv(
    s: Site,
    g: Expr,
    x: Expr,
    w: Expr,
    bias: Expr | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Grads:
    g, x, w = _ranked(g, x, w, kernel_shape)
    windows = sliding(x, g, w.shape[2:], strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad)
    if s.needs(x):
        yield x, _image_gradient(g, w, windows, group, frozen=not s.needs(w))
    if s.needs(w):
        yield w, weight_gradient(x, g, windows, group)
    if s.needs(bias):
        yield bias, channel_sum(g)


def _ranked(g: Expr, x: Expr, w: Expr, kernel_shape: Sequence[int]) -> list[Expr]:
    """Return the three tensors with their common rank, which needs to be known of only one."""
    rank = len(kernel_shape) + 2 if kernel_shape else w.facts.rank or x.rank
    g, x, w = (with_rank(tensor, rank) for tensor in (g, x, w))
    return [g, x, w.sized([*w.shape[:2], *kernel_shape]) if kernel_shape else w]


def _image_gradient(g: Expr, w: Expr, windows: Windows, group: int, frozen: bool) -> Expr:
    # Flipping costs nothing for a constant, and little for a depthwise or pointwise kernel.
    light = w.shape[:2] == (group, 1) or all(width == 1 for width in windows.kernel)
    if (frozen or light) and (mirrored := _mirrored(windows)) is not None:
        return mirrored.convolve(g, _flipped(w, group), dilations=windows.dilations, group=group)
    return windows.spread(g, w, group)


def _mirrored(windows: Windows) -> Windows | None:
    """Return the windows of a Conv that does ConvTranspose's work faster, if the stride is 1."""
    axes = []
    for axis in windows:
        margin = (axis.kernel - 1) * axis.dilation
        before, after = margin - axis.before, margin - axis.after
        if (
            axis.stride > 1
            or not (isinstance(before, int) and isinstance(after, int))
            or min(before, after) < 0
        ):
            return None
        axes.append(replace(axis, size=axis.count, count=axis.size, before=before, after=after))
    return Windows(axes)


def _flipped(w: Expr, group: int) -> Expr:
    """Return the kernel back to front, with each group's input and output channels exchanged."""
    filters, channels, *kernel = w.shape
    if wide := [axis for axis, width in enumerate(kernel, 2) if width != 1]:
        w = w.op.Slice(w, [-1] * len(wide), [-END] * len(wide), wide, [-1] * len(wide))
    if group == 1:
        return w.move_axis(1, 0)
    grouped = w.reshape([group, filters // group, channels, *kernel])
    exchanged = grouped if channels == 1 else grouped.move_axis(2, 1)
    return exchanged.reshape([group * channels, filters // group, *kernel])


@vjp("ConvTranspose", reduces=True)
def conv_transpose(
    s: Site,
    g: Expr,
    x: Expr,
    w: Expr,
    bias: Expr | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Grads:
    g, x, w = _ranked(g, x, w, kernel_shape)
    image, axes, rank = g, [], g.rank - 2
    for i, axis in enumerate(sliding(g, x, w.shape[2:], strides=strides, dilations=dilations)):
        extra = output_padding[i] if output_padding else 0
        before, after = (pads[i], pads[i + rank]) if pads else (0, 0)
        padding: tuple[Dim, Dim] = before, after
        if output_shape or auto_pad.startswith("SAME"):
            padding = _automatic_padding(s, axis, extra, auto_pad, sized=bool(output_shape))
        axes.append(replace(axis, before=padding[0], after=s.op.maximum(padding[1] - extra, 0)))
    windows = Windows(axes)
    if output_shape or any(
        extra >= stride for extra, stride in zip(output_padding, windows.strides, strict=False)
    ):
        image, windows = _covered_part(g, windows)
    if s.needs(x):
        yield x, windows.convolve(image, w, strides=windows.strides, dilations=windows.dilations, group=group)
    if s.needs(w):
        yield w, weight_gradient(image, x, windows, group)
    if s.needs(bias):
        yield bias, channel_sum(g)


def _automatic_padding(s: Site, axis: Axis, extra: int, auto_pad: str, sized: bool) -> tuple[Dim, Dim]:
    """Return what ConvTranspose trims off each end to reach `output_shape`, or `stride` times its input."""
    reach = (axis.kernel - 1) * axis.dilation + 1
    total = s.op.maximum((axis.extent - axis.size if sized else reach - axis.stride) + extra, 0)
    before = (total + int(auto_pad != "SAME_UPPER")) // 2
    return before, total - before


def _covered_part(g: Expr, windows: Windows) -> tuple[Expr, Windows]:
    """Drop the end of the output that no window wrote to, where a Conv would find one window too many."""
    sizes = [g.op.minimum(axis.size, g.op.maximum(axis.extent - axis.before, 1)) for axis in windows]
    axes = [replace(axis, size=size) for axis, size in zip(windows, sizes, strict=True)]
    return crop(g, [0] * len(sizes), sizes).sized([*g.shape[:2], *sizes]), Windows(axes)


@vjp("Col2Im")
def col2im(
    s: Site,
    g: Expr,
    columns: Expr,
    image_shape: Expr,
    block_shape: Expr,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Grads:
    rank = len(block_shape.facts.entries or image_shape.facts.entries or strides or dilations) or g.rank - 2
    g, axes = with_rank(g, rank + 2), []
    kernel: Sequence[Dim] = block_shape.ints or [block_shape.take(i) for i in range(rank)]
    for axis in sliding(g, g, kernel, strides=strides, dilations=dilations, pads=pads):
        room = axis.padded_size - (axis.kernel - 1) * axis.dilation - 1
        axes.append(replace(axis, count=room // axis.stride + 1))
    windows = Windows(axes)
    yield columns, windows.flat_padded(g).take(windows.taps(s.op).mT, axis=2).reshape_as(columns)
