"""Normalisations."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Grads, decomposition, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Builder, Expr, prod, widened


def trailing(x: Expr, axis: int) -> range:
    """Return the axes from `axis` on, counted from the back."""
    return range(axis if axis < 0 else axis - x.rank, 0)


def standardised(x: Expr, axis: int, epsilon: float, may_be_empty: bool = False) -> tuple[Expr, Expr]:
    """Return `x` with mean 0 and variance 1 over the axes from `axis` on, and the inverse deviation.

    The kernel redoes both in one pass, which leaves the runtime free to fuse the forward nodes. It refuses
    axes that are empty.
    """
    op, axes = x.op, trailing(x, axis)
    if x.dtype == ir.DataType.DOUBLE or x.facts.rank is None or may_be_empty:
        centred = widened(x) - widened(x).mean(axes, keepdims=True)
        inverse = op.Reciprocal(op.Sqrt((centred**2).mean(axes, keepdims=True) + epsilon))
        return (centred * inverse).cast(x.dtype), inverse.cast(x.dtype)
    ones = op.full(x.shape[axis:], 1, x.dtype)
    unit, _, inverse = op.multi("LayerNormalization", 3, x, ones, axis=axis, epsilon=epsilon)
    return unit, inverse.cast(x.dtype)


def _through_standardising(g: Expr, unit: Expr, inverse: Expr, axes: range) -> Expr:
    return (g - g.mean(axes, keepdims=True) - unit * (g * unit).mean(axes, keepdims=True)) * inverse


@vjp("LayerNormalization", multi_output=True, reduces=True)
def layer_norm(
    s: Site,
    gs: Sequence[Expr | None],
    x: Expr,
    scale: Expr | None = None,
    bias: Expr | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Grads:
    g, g_mean, g_inverse = [*gs, None, None][:3]
    may_be_empty = not all(isinstance(size, int) and size for size in (x.facts.shape or ())[axis:])
    unit, inverse = standardised(x, axis, epsilon, may_be_empty)
    if g is not None:
        if s.needs(x):
            scaled = g if scale is None else (g * scale).shaped_as(x)
            yield x, _through_standardising(scaled, unit, inverse, trailing(x, axis))
        if s.needs(scale):
            yield scale, (g * unit).sum_to(scale)
        if s.needs(bias):
            yield bias, g.sum_to(bias)
    if g_mean is not None or g_inverse is not None:
        count = s.op.tensor(prod(x.shape[axis:]), x.dtype)
        if g_mean is not None:
            yield x, (g_mean.cast(x.dtype) / count).expand_as(x)
        if g_inverse is not None:
            yield x, unit * -(g_inverse.cast(x.dtype) * inverse**2 / count)


@vjp("RMSNormalization", reduces=True)
def rms_norm(
    s: Site, g: Expr, x: Expr, scale: Expr, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Grads:
    axes, wide = trailing(x, axis), widened(x)
    inverse = s.op.Reciprocal(s.op.Sqrt((wide**2).mean(axes, keepdims=True) + epsilon)).cast(x.dtype)
    unit = x * inverse
    if s.needs(x):
        scaled = (g * scale).cast(x.dtype).shaped_as(x)
        yield x, (scaled - unit * (scaled * unit).mean(axes, keepdims=True)) * inverse
    if s.needs(scale):
        yield scale, (g * unit.cast(g.dtype)).sum_to(scale)


def per_channel(vector: Expr, x: Expr) -> Expr:
    """Return a vector of channels, ready to broadcast against `x`."""
    return vector.cast(x.dtype).unsqueeze(range(1, x.rank - 1))


def channel_sum(x: Expr) -> Expr:
    # onnxruntime has fast kernels for the last axes and for the first, but none for both at once.
    return x.sum(range(2, x.rank)).sum(0, keepdims=x.rank == 1)


@vjp("InstanceNormalization", reduces=True)
def instance_norm(s: Site, g: Expr, x: Expr, scale: Expr, bias: Expr, *, epsilon: float = 1e-5) -> Grads:
    # Rounding errors in half precision add up over an image, while the terms themselves cancel.
    (unit, inverse), wide = standardised(widened(x), 2, epsilon), widened(g)
    if s.needs(x):
        factor = inverse * per_channel(scale, unit)
        yield x, _through_standardising(wide, unit, factor, trailing(x, 2)).cast(x.dtype)
    yield scale, channel_sum(wide * unit).cast(scale.dtype)
    yield bias, channel_sum(wide).cast(bias.dtype)


@decomposition("GroupNormalization")
def group_norm(
    op: Builder,
    node: ir.Node,
    x: Expr,
    scale: Expr,
    bias: Expr,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Expr:
    batch, channels, *rest = x.shape
    groups = widened(x).reshape([batch, num_groups, channels // num_groups * prod(rest)])
    unit, _ = standardised(groups, 2, epsilon)
    if op.opset < 21:
        # There was one scale and bias for each group.
        return (unit * per_channel(scale, unit) + per_channel(bias, unit)).reshape_as(x).cast(x.dtype)
    unit = unit.reshape_as(x)
    return (unit * per_channel(scale, unit) + per_channel(bias, unit)).cast(x.dtype)


@vjp("LpNormalization", reduces=True)
def lp_norm(s: Site, g: Expr, x: Expr, *, axis: int = -1, p: int = 2) -> Grads:
    norm = x.reduce("ReduceL1" if p == 1 else "ReduceL2", axis, keepdims=True)
    zero = norm.equals(0).cast(x.dtype)
    direction = s.op.Sign(x) if p == 1 else s.y
    yield x, (g - direction * (g * s.y).sum(axis, keepdims=True)) * ((1 - zero) / (norm + zero))


@decomposition("MeanVarianceNormalization")
def mean_variance_normalization(
    op: Builder, node: ir.Node, x: Expr, *, axes: Sequence[int] = (0, 2, 3)
) -> Expr:
    # The standard's own body adds a float32 constant, whatever the type of `x`.
    wide = widened(x)
    centred = wide - wide.mean(axes, keepdims=True)
    return (centred / (op.Sqrt((centred**2).mean(axes, keepdims=True)) + 1e-9)).cast(x.dtype)
