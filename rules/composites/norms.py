"""LayerNorm and RMS norm as models and exporters write them out, with any casts between float types."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Grads, Rule
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import DOUBLE, FLOAT, Expr, widened
from onnx_autodiff.compiler.build.match import Match, Reader
from onnx_autodiff.compiler.build.pattern import (
    Axes,
    Part,
    Pattern,
    Scalar,
    Tensor,
    TrailingAxes,
    ops,
    sqrt,
    through,
)
from onnx_autodiff.compiler.graph.graphs import operands
from onnx_autodiff.compiler.graph.op_sets import IN_ORDER, RESHAPES, source_through
from onnx_autodiff.compiler.shapes.facts import HALF_TYPES, facts_of
from onnx_autodiff.compiler.shapes.operators import reduced_axes
from onnx_autodiff.rules.composites.formulas import formula_of, keeps_shape
from onnx_autodiff.rules.nn import norm


class _ThroughCasts(Reader):
    """A cast between floats passes its gradient on unchanged. One through integers does not."""

    def __init__(self, graph: ir.Graph | None) -> None:
        super().__init__(graph, copies=("Identity", "Cast"))

    def original(self, value: ir.Value) -> ir.Value | None:
        if (original := super().original(value)) is None:
            return None
        dtypes = {facts_of(value).dtype, facts_of(original).dtype}
        return original if dtypes <= {*HALF_TYPES, FLOAT, DOUBLE} else None


def _is_plain_norm(y: ir.Value, found: Match) -> bool:
    """Without an epsilon the parts need their guards, and with another reader their own gradients."""
    return keeps_shape(y, found) and found["epsilon"] > 0 and found.is_self_contained("Shape")


_norm_formula = functools.partial(formula_of, when=_is_plain_norm, reader=_ThroughCasts)


def _mean(x: Pattern, axes: Axes) -> Pattern:
    """A mean that keeps its axes, or gets them back."""
    reduced = ops.ReduceMean(x, ..., axes=axes) | ops.GlobalAveragePool(x, axes=axes)
    return through(reduced, *RESHAPES, "Expand").where(_has_reduced_shape)


def _has_reduced_shape(mean: ir.Value, _: Match) -> bool:
    node = source_through(mean, *IN_ORDER, "Expand").producer()
    assert node is not None
    shape, axes = facts_of(operands(node)[0]).shape or (), reduced_axes(node) or ()
    return facts_of(mean).shape == tuple(1 if i in axes else shape[i] for i in range(-len(shape), 0))


def _deviation(x: Tensor, epsilon: Scalar, variance: Part, axes: Axes) -> Pattern:
    mean = _mean(x, axes)
    from_moments = _mean(x**2, axes) - mean**2
    return sqrt(variance(_mean((x - mean) ** 2, axes) | from_moments | ops.Max(from_moments, 0)) + epsilon)


def _root_mean_square(x: Tensor, epsilon: Scalar, variance: Part, axes: Axes) -> Pattern:
    return sqrt(variance(_mean(x**2, axes)) + epsilon)


def _scaled_quotient(x: Pattern, divisor: Pattern, scale: Tensor) -> Pattern:
    return x / divisor * scale | x * scale / divisor | x * (scale / divisor)


def _in_widest_type(gradient: Callable[..., Grads]) -> Rule:
    """Return a rule that runs an operator's `gradient` in the widest of the formula's types."""

    def widened_norm(s: Site, g: Expr, *inputs: Expr, variance: ir.Value, **attributes: Any) -> Grads:
        dtypes = {facts_of(variance).dtype, g.dtype, *(x.dtype for x in inputs)}
        dtype = g.dtype if len(dtypes) == 1 else DOUBLE if DOUBLE in dtypes else FLOAT
        narrow = {x.source: x for x in inputs}
        wide = (replace(x.cast(dtype), source=x.source) for x in inputs)
        for x, contribution in gradient(s, g.cast(dtype), *wide, **attributes):
            assert isinstance(contribution, Expr)
            yield x, contribution.cast(narrow[x.source].dtype)

    return Rule(widened_norm, reduces=True)


_LAYER_NORM = _in_widest_type(lambda s, g, *inputs, **given: norm.layer_norm(s, [g], *inputs, **given))


def _from_result(
    s: Site, g: Expr, x: Expr, *, epsilon: float, variance: ir.Value, axes: Sequence[int], centres: bool
) -> Grads:
    """Project `g` off the normalised result, which a scale's gradient would save anyway."""
    g, y = widened(g), widened(s.y)
    inverse = s.op.Reciprocal(s.op.Sqrt(s.read(variance).cast(y.dtype) + epsilon))
    centred = g - g.mean(axes, keepdims=True) if centres else g
    yield x, ((centred - y * (g * y).mean(axes, keepdims=True)) * inverse).cast(x.dtype)


# The first formula that matches is taken. LayerNorm is also the RMS norm of a centred tensor, so it is first.
@_norm_formula(_LAYER_NORM)
def standardising(x: Tensor, epsilon: Scalar, variance: Part, axis: TrailingAxes) -> Pattern:
    return (x - _mean(x, axis)) / _deviation(x, epsilon, variance, axis)


@_norm_formula(Rule(_from_result, reduces=True), centres=True)
def standardising_any_axes(x: Tensor, epsilon: Scalar, variance: Part, axes: Axes) -> Pattern:
    """Such as the channels of an image."""
    return standardising(x, epsilon, variance, axes)


@_norm_formula(_LAYER_NORM)
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor, epsilon: Scalar, variance: Part, axis: TrailingAxes
) -> Pattern:
    mean, deviation = _mean(x, axis), _deviation(x, epsilon, variance, axis)
    scaled, gain = _scaled_quotient(x - mean, deviation, scale), scale / deviation
    return scaled | scaled + bias | x * gain + (bias - mean * gain | bias + -mean * gain)


@_norm_formula(Rule(_from_result, reduces=True), centres=False)
def unscaled_rms_norm(x: Tensor, epsilon: Scalar, variance: Part, axes: Axes) -> Pattern:
    return x / _root_mean_square(x, epsilon, variance, axes)


@_norm_formula(_in_widest_type(norm.rms_norm))
def rms_norm(x: Tensor, scale: Tensor, epsilon: Scalar, variance: Part, axis: TrailingAxes) -> Pattern:
    return _scaled_quotient(x, _root_mean_square(x, epsilon, variance, axis), scale)
