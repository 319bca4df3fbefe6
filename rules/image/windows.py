"""Where the windows of a convolution or a pool lie, and the linear maps between an image and its windows.

Tensors are laid out as `[batch, channels, *spatial]`. Where the standard and onnxruntime place a window
differently, this follows onnxruntime.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_autodiff.compiler.build.expr import END, Builder, Dim, Expr, prod


@dataclass(frozen=True)
class Axis:
    """`count` windows of `kernel` taps, along `size` entries."""

    size: Dim
    count: Dim
    kernel: Dim
    stride: int = 1
    dilation: int = 1
    # Zeros around the entries. Neither is negative.
    before: Dim = 0
    after: Dim = 0
    # Entries ahead of the first window.
    skipped: Dim = 0

    @property
    def extent(self) -> Dim:
        """From the first tap of the first window to the last tap of the last."""
        return (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def padded_size(self) -> Dim:
        return self.size - self.skipped + self.before + self.after

    @property
    def overhang(self) -> Dim:
        """How far the last window reaches past the last entry. It is negative if it stops short."""
        return self.after if self.stride == 1 else self.extent - self.before + self.skipped - self.size

    def taps(self, op: Builder) -> Expr:
        """Return the position of each tap among the padded entries, as `[count, kernel]`."""
        starts, offsets = op.arange(self.count) * self.stride, op.arange(self.kernel) * self.dilation
        return (starts.unsqueeze(1) + offsets).sized([self.count, self.kernel])


@dataclass(frozen=True)
class Windows:
    axes: Sequence[Axis]

    def __iter__(self) -> Iterator[Axis]:
        return iter(self.axes)

    def __len__(self) -> int:
        return len(self.axes)

    @property
    def sizes(self) -> list[Dim]:
        return [axis.size for axis in self]

    @property
    def counts(self) -> list[Dim]:
        return [axis.count for axis in self]

    @property
    def kernel(self) -> list[Dim]:
        return [axis.kernel for axis in self]

    @property
    def strides(self) -> list[int]:
        return [axis.stride for axis in self]

    @property
    def dilations(self) -> list[int]:
        return [axis.dilation for axis in self]

    def padded(self, x: Expr) -> Expr:
        """Return `x` with its padding, so that the first window starts at the first entry."""
        x = crop(x, [axis.skipped for axis in self], [None] * len(self))
        return pad(x, [axis.before for axis in self], [axis.after for axis in self])

    def convolve(self, x: Expr, w: Expr, **attributes: Any) -> Expr:
        """Return a Conv over `x` with this padding, as an attribute unless it depends on run-time sizes."""
        pads = [*(axis.before for axis in self), *(axis.after for axis in self)]
        if all(isinstance(n, int) for n in pads) and all(axis.skipped == 0 for axis in self):
            return x.op.Conv(x, w, pads=pads, **attributes)
        return x.op.Conv(self.padded(x), w, **attributes)

    def spread(self, g: Expr, w: Expr, group: int = 1) -> Expr:
        """Add each window's value in `g`, weighted by `w`, to the entries under it."""
        # `output_shape` is of no use here: with `pads`, runtimes disagree on it by one entry.
        heads, tails, extras, starts, lengths = zip(*map(_trimming, self), strict=True)
        image = g.op.ConvTranspose(
            g,
            w,
            strides=self.strides,
            dilations=self.dilations,
            group=group,
            pads=[*heads, *tails],
            output_padding=list(extras),
        )
        image = pad(image, [axis.skipped for axis in self], [0] * len(self))
        return crop(image, starts, lengths).sized([g.shape[0], w.shape[1] * group, *self.sizes])

    def taps(self, op: Builder) -> Expr:
        """Return the position of each tap in the flattened padded image, as `[windows, taps]`."""
        first, *others = self.axes
        flat = first.taps(op)
        for axis in others:
            count, width = flat.shape
            nested = (flat * axis.padded_size).unsqueeze([1, 3]) + axis.taps(op).unsqueeze([0, 2])
            flat = nested.reshape([count * axis.count, width * axis.kernel])
        return flat

    def flat_padded(self, x: Expr) -> Expr:
        """Return what `taps` indexes: `[batch, channels, entries]`."""
        return self.padded(x).reshape([*x.shape[:2], prod(axis.padded_size for axis in self)])


def _trimming(axis: Axis) -> tuple[int, int, int, Dim, Dim | None]:
    """Return ConvTranspose's two pads and output padding, then the start and length to keep of its result."""
    before, overhang = axis.before, axis.overhang
    if not isinstance(before, int):
        return 0, 0, axis.stride - 1, before, axis.size
    if isinstance(overhang, int):
        return before, max(overhang, 0), max(-overhang, 0), 0, None
    return before, 0, axis.stride - 1, 0, axis.size


def sliding(
    x: Expr,
    y: Expr,
    kernel: Sequence[Dim],
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    pool: bool = False,
) -> Windows:
    """Return the windows by which `x` became `y`. A `pool` works out its SAME padding in its own way."""
    op, rank, axes = x.op, len(kernel), []
    for i, (size, count, width) in enumerate(zip(x.shape[2:], y.shape[2:], kernel, strict=True)):
        stride, dilation = strides[i] if strides else 1, dilations[i] if dilations else 1
        padding: Sequence[Dim] = (pads[i], pads[i + rank]) if pads and auto_pad == "NOTSET" else ()
        if auto_pad.startswith("SAME"):
            reach = (width - 1) * (1 if pool else dilation) + 1
            padding = _same_padding(op, size, reach, stride, auto_pad, pool)
        axes.append(Axis(size, count, width, stride, dilation, *padding))
    return Windows(axes)


def _same_padding(
    op: Builder, size: Dim, reach: Dim, stride: int, auto_pad: str, pool: bool
) -> tuple[Dim, Dim, Dim]:
    """Return the zeros before and after, and the entries skipped."""
    total = reach - 1 - (0 if stride == 1 else (size + (stride - 1)) % stride)
    rounded = total + int(auto_pad == "SAME_LOWER")
    if isinstance(reach, int) and reach >= stride:
        return rounded // 2, total - rounded // 2, 0
    # With a stride beyond the kernel the total can be negative, and onnxruntime then starts further in.
    before = op.maximum(rounded, 0) // 2
    return before, op.maximum(total - before, 0), op.maximum(-rounded - int(not pool), 0) // 2


def with_rank(x: Expr, rank: int) -> Expr:
    """Return `x`, whose rank the caller knows even where inference does not."""
    return x if x.facts.shape is not None else x.sized([x.shape_tensor.take(axis) for axis in range(rank)])


def pad(x: Expr, before: Sequence[Dim], after: Sequence[Dim]) -> Expr:
    """Return `x` with zeros around the spatial axes."""
    if all(n == 0 for n in (*before, *after)):
        return x
    return x.op.Pad(x, [0, 0, *before, 0, 0, *after])


def crop(x: Expr, starts: Sequence[Dim], lengths: Sequence[Dim | None]) -> Expr:
    """Return a part of each spatial axis. A length of None runs to the end."""
    op, cuts = x.op, []
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True), 2):
        to_the_end = length is None or op.size_of(length) == (x.facts.shape or {axis: None})[axis]
        if start != 0 or not to_the_end:
            cuts.append((start, END if length is None else start + length, axis))
    return op.Slice(x, *zip(*cuts, strict=True)) if cuts else x
