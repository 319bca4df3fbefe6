"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnx_autodiff.compiler.autodiff.guards import strong_zero
from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import INT64, Expr, prod, widened
from onnx_autodiff.rules.common.products import product_gradient
from onnx_autodiff.rules.common.signs import at_zero
from onnx_autodiff.rules.elementwise.unary import over_norm
from onnx_autodiff.rules.tensor.index import count_of, positions


@dataclass(frozen=True)
class Reduction:
    """The axes that a node reduces. Whatever a method returns broadcasts against the node's input."""

    # None for all axes, and an Expr for those that arrive at run time.
    axes: list[int] | Expr | None
    keepdims: int
    noop_with_empty_axes: int

    def restore(self, result: Expr) -> Expr:
        """Return a tensor shaped like the node's output, with the axes that it dropped."""
        if self.keepdims or self.axes is None:
            return result
        if isinstance(self.axes, Expr):
            return result.op.Unsqueeze(result, self.axes)
        return result.unsqueeze(self.axes)

    def apply(self, op_type: str, x: Expr) -> Expr:
        if isinstance(self.axes, Expr):
            return x.op.emit(op_type, x, self.axes, noop_with_empty_axes=self.noop_with_empty_axes)
        return x.reduce(op_type, self.axes, keepdims=True)

    def sum(self, x: Expr) -> Expr:
        return self.apply("ReduceSum", x)


# From the site, the reduction, the restored gradient and the input to the input's gradient.
Formula: TypeAlias = Callable[[Site, Reduction, Expr, Expr], Expr]


def reduction(*names: str, **traits: Any) -> Callable[[Formula], Formula]:
    """Register a formula as the rule of these operators."""

    def register(formula: Formula) -> Formula:
        @vjp(*names, **traits)
        def rule(
            s: Site,
            g: Expr,
            x: Expr,
            axes: Expr | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Grads:
            over = Reduction(_reduced_axes(x, axes, noop_with_empty_axes), keepdims, noop_with_empty_axes)
            yield x, formula(s, over, over.restore(g), x)

        return formula

    return register


def _reduced_axes(x: Expr, axes: Expr | None, noop_with_empty_axes: int) -> list[int] | Expr | None:
    if axes is None or axes.facts.shape == (0,):
        return [] if noop_with_empty_axes else None
    if x.facts.rank is None or (axes.ints is None and axes.facts.shape == (1,)):
        return axes
    if axes.ints is None:
        # onnxruntime lets an axis be listed twice, as in [0, -1] for a vector.
        listed = x.op.ScatterElements(
            x.op.full([x.rank], 0, INT64), axes, x.op.full(axes.shape_tensor, 1, INT64)
        )
        return x.op.NonZero(listed).reshape([-1])
    return sorted({axis % x.rank for axis in axes.ints}) if x.rank else []


@reduction("ReduceSum")
def reduce_sum(s: Site, over: Reduction, g: Expr, x: Expr) -> Expr:
    return g.expand_as(x)


@reduction("ReduceMean")
def reduce_mean(s: Site, over: Reduction, g: Expr, x: Expr) -> Expr:
    if isinstance(over.axes, list):
        count = prod(x.shape[axis] for axis in over.axes)
    else:
        count = count_of(x) if over.axes is None else count_of(x) // s.op.maximum(count_of(g), 1)
    # Half precision cannot count beyond 65504.
    wide = widened(g)
    return (wide / s.op.tensor(s.op.maximum(count, 1), wide.dtype)).cast(g.dtype).expand_as(x)


@reduction("ReduceMax", "ReduceMin", selects=True)
def reduce_extremum(s: Site, over: Reduction, g: Expr, x: Expr) -> Expr:
    # Not the saved output, whose last bits may differ from those of its own entry.
    wins = widened(x).equals(over.apply(s.node.op_type, widened(x))).shaped_as(x)
    if s.context.options.ties == "first":
        numbers = positions(x)
        wins = numbers.equals(over.apply("ReduceMin", s.op.where(wins, numbers, s.op.tensor(count_of(x)))))
    if s.context.options.ties == "split":
        wide = widened(g)
        # Nothing equals a NaN result.
        g = (wide / s.op.Max(over.sum(wins.cast(wide.dtype)), 1)).cast(g.dtype)
    return s.mask(g, wins)


@reduction("ReduceProd")
def reduce_product(s: Site, over: Reduction, g: Expr, x: Expr) -> Expr:
    return product_gradient(
        g, x, multiply=lambda t: over.apply("ReduceProd", t), add=over.sum, spread=lambda t: t
    )


@reduction("ReduceL1")
def reduce_l1(s: Site, over: Reduction, g: Expr, x: Expr) -> Expr:
    return (s.mask(g, ~x.equals(0)) if s.unbounded else g) * s.op.Sign(x)


@reduction("ReduceL2")
def reduce_l2(s: Site, over: Reduction, g: Expr, x: Expr) -> Expr:
    return x * over_norm(s, g, over.restore(s.y))


@reduction("ReduceSumSquare")
def reduce_sum_square(s: Site, over: Reduction, g: Expr, x: Expr) -> Expr:
    return x * (2 * g)


@reduction("ReduceLogSum", singular=at_zero(0))
def reduce_log_sum(s: Site, over: Reduction, g: Expr, x: Expr) -> Expr:
    return strong_zero(g / over.sum(x), g).expand_as(x)


@reduction("ReduceLogSumExp")
def reduce_log_sum_exp(s: Site, over: Reduction, g: Expr, x: Expr) -> Expr:
    # A row that is all -inf gets zeros.
    y = over.restore(s.y)
    weights = s.op.Exp(x - s.op.where(y > -math.inf, y, 0)).shaped_as(x)
    # Far out, `y` is rounded so coarsely that the weights no longer add up to 1.
    total = over.sum(weights)
    return weights * (g / (total + total.equals(0).cast(g.dtype)))
