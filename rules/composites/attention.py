"""The softmax of an attention, and its product with the values."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import MATCHERS, Grads, Rule
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.build.match import Match
from onnx_autodiff.compiler.build.pattern import Axis, Part, Pattern, Tensor, ops
from onnx_autodiff.compiler.graph.op_sets import source_through
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.rules.composites.formulas import formula_of, keeps_shape


@formula_of("Softmax")
def safe_softmax(x: Tensor, axis: Axis) -> Pattern:
    """A Softmax whose fully masked rows are set to 0. From that result, its rule gives them 0 too."""
    weights = ops.Softmax(x, axis=axis)
    return ops.Where(ops.IsNaN(weights), 0, weights).where(keeps_shape)


def _attend(s: Site, g: Expr, scores: Expr, values: Expr, *, weights: ir.Value, axis: int) -> Grads:
    p, y = s.read(weights), s.y
    if s.needs(scores):
        # Softmax's sum(p * dp) equals sum(g * y), which is over the head's width and not the length.
        yield scores, p * (g @ values.mT - (g * y).sum(axis, keepdims=True))
    if s.needs(values):
        yield values, p.mT @ g


def _is_batched_over_keys(y: ir.Value, found: Match) -> bool:
    """Whether the softmax is along the last axis, and the product broadcasts no batch axis."""
    shapes = [facts_of(x).shape or () for x in (found["weights"], found["values"], y)]
    return found["axis"] == len(shapes[0]) - 1 >= 2 and len({shape[:-2] for shape in shapes}) == 1


def _ends_no_composite(weights: ir.Value, _: Match) -> bool:
    softmax = source_through(weights).producer()
    return softmax is not None and not any(matcher(softmax) for matcher in MATCHERS["Softmax"])


@formula_of(Rule(_attend, reduces=True), when=_is_batched_over_keys)
def attention(x: Tensor, values: Tensor, weights: Part, axis: Axis) -> Pattern:
    return weights(ops.Softmax(x, axis=axis).where(_ends_no_composite) | safe_softmax(x, axis)) @ values
