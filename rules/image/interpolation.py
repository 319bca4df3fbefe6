"""Reading images between their pixels, with Gather and arithmetic, which give derivatives of every order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx_autodiff.compiler.build.expr import INT64, Dim, Expr, prod

# The parameter of the cubic convolution kernel, as GridSample fixes it.
_CUBIC_A = -0.75


class Taps(NamedTuple):
    """The pixels that each point reads along one axis, and their weights. Taps are the first axis of both."""

    pixels: Expr
    weights: Expr


def as_float(size: Dim, like: Expr) -> Expr:
    return like.op.tensor(size, like.dtype)


def clamped(position: Expr, length: Dim) -> Expr:
    """Return the nearest position inside an axis. At its ends the derivative is 0, as in PyTorch."""
    op, last = position.op, as_float(length - 1, position)
    return op.where(position <= 0, 0, op.where(position >= last, last, position))


def linear_taps(position: Expr) -> Taps:
    pixel, fraction = _split(position)
    return Taps(_stack([pixel, pixel + 1]), _stack([1 - fraction, fraction]))


def cubic_taps(position: Expr) -> Taps:
    pixel, fraction = _split(position)

    def near(distance: Expr) -> Expr:
        return ((_CUBIC_A + 2) * distance - (_CUBIC_A + 3)) * distance * distance + 1

    rest = 1 - fraction
    overshoot = _CUBIC_A * fraction * rest
    weights = [overshoot * rest, near(fraction), near(rest), overshoot * fraction]
    return Taps(_stack([pixel + offset for offset in range(-1, 3)]), _stack(weights))


def _split(position: Expr) -> tuple[Expr, Expr]:
    """Return the integer part and the fraction. No gradient passes through the former."""
    op = position.op
    # Far outside any image, so that infinity does not overflow the integer.
    bounded = op.Clip(position, -(2.0**40), 2.0**40)
    pixel = op.Floor(bounded).cast(INT64)
    return pixel, bounded - pixel.cast(position.dtype)


def _stack(parts: Sequence[Expr]) -> Expr:
    return parts[0].op.concat([part.unsqueeze(0) for part in parts])


def with_zero_row(rows: Expr) -> Expr:
    return rows.op.concat([rows, rows.op.full([1, rows.shape[1]], 0, rows.dtype)])


def pixel_rows(images: Expr) -> Expr:
    """Return [images, channels, ...] as one row for each pixel, and a last row of zeros for the outside."""
    count, channels, *lengths = images.shape
    return with_zero_row(images.move_axis(1, -1).reshape([prod([count, *lengths]), channels]))


def row_numbers(images: Expr, image: Expr, pixels: Sequence[Expr]) -> Expr:
    """Return where `pixel_rows` has these pixels of these images. The operands broadcast."""
    count, _, *lengths = images.shape
    row, inside = image, image >= 0
    for pixel, length in zip(pixels, lengths, strict=True):
        row, inside = row * length + pixel, inside & (pixel >= 0) & (pixel < length)
    return images.op.where(inside, row, prod([count, *lengths]))


def weighted_pixels(images: Expr, image: Expr, axes: Sequence[Taps]) -> Expr:
    """Return the terms of an interpolation, as [terms, *points, channels]. A negative `image` reads zeros."""

    def on_own_axis(x: Expr, own: int) -> Expr:
        return x.unsqueeze(axis for axis in range(len(axes)) if axis != own)

    def merged(x: Expr) -> Expr:
        return x.reshape([prod(x.shape[: len(axes)]), *x.shape[len(axes) :]])

    rows = row_numbers(images, image, [on_own_axis(taps.pixels, own) for own, taps in enumerate(axes)])
    weights = on_own_axis(axes[0].weights, 0)
    for own, taps in enumerate(axes[1:], 1):
        weights = weights * on_own_axis(taps.weights, own)
    return pixel_rows(images).take(merged(rows.shaped_as(weights))) * merged(weights).unsqueeze(-1)
