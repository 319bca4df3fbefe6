"""Elementary functions of one tensor."""

from __future__ import annotations

import math
from typing import Any

from onnx_autodiff.compiler.autodiff.activity import gradient_type
from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr, widened
from onnx_autodiff.compiler.options import ROUNDING_OPERATORS
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.rules.common.signs import (
    above_zero,
    at_zero,
    below_zero,
    is_norm_at_zero,
    somewhere,
    steep_root,
)
from onnx_autodiff.rules.common.surrogates import STRAIGHT_THROUGH


@vjp("Identity", elementwise=True)
def identity(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g


@vjp("Cast", "CastLike", elementwise=True, ignores={1})
def cast(s: Site, g: Expr, x: Expr, like: Expr | None = None, **conversion: Any) -> Grads:
    y = s.node.outputs[0]
    # A surrogate's own casts are left out, because it reports its rounding itself.
    if facts_of(y).quantized and not x.facts.quantized and not s.context.is_generated(y):
        s.estimate(STRAIGHT_THROUGH)
    yield x, g.cast(gradient_type(x.facts) or x.dtype)


@vjp("Neg", elementwise=True)
def neg(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, -g


@vjp("Abs", elementwise=True)
def absolute(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, (s.mask(g, s.y > 0) if s.unbounded else g) * s.op.Sign(x)


@vjp(*ROUNDING_OPERATORS, elementwise=True, reason="it is constant between its steps")
def rounding(s: Site, g: Expr, x: Expr) -> Grads:
    name = s.node.op_type
    if s.context.is_generated(s.node) and "/grad/" in (s.node.name or ""):
        return  # It is part of a first derivative, like the Sign of Abs, and none of the user's.
    if name in s.context.options.straight_through:
        s.estimate(f"{name} passes its gradient straight through, which is an estimate")
        yield x, g
    else:
        s.context.warn(
            f"{name} has a zero gradient; --straight-through {name} passes the gradient on", s.node
        )


@vjp("Reciprocal", elementwise=True, singular=at_zero(0))
def reciprocal(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, -(g * s.y**2)


@vjp("Sqrt", elementwise=True, singular=steep_root, non_finite=below_zero)
def sqrt(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, over_norm(s, g, 2 * s.y) if is_norm_at_zero(x.source) else g / (2 * s.y)


def over_norm(s: Site, g: Expr, norm: Expr) -> Expr:
    """Return `g / norm`, and 0 where the norm is."""
    wide = widened(norm)
    zero = wide.equals(0)
    return (s.mask(widened(g), ~zero) / (wide + zero.cast(wide.dtype))).cast(g.dtype)


@vjp("Exp", elementwise=True, non_finite=above_zero)
def exp(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * s.y


@vjp("Log", elementwise=True, singular=at_zero(0))
def log(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g / x


@vjp("Erf", elementwise=True)
def erf(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * (2 / math.sqrt(math.pi) * s.op.Exp(-(x**2)))


@vjp("Sin", elementwise=True)
def sin(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * s.op.Cos(x)


@vjp("Cos", elementwise=True)
def cos(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, -(g * s.op.Sin(x))


@vjp("Tan", elementwise=True)
def tan(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * (1 + s.y**2)


@vjp("Asin", elementwise=True, singular=somewhere)
def asin(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g / s.op.Sqrt(1 - x**2)


@vjp("Acos", elementwise=True, singular=somewhere)
def acos(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, -g / s.op.Sqrt(1 - x**2)


@vjp("Atan", elementwise=True)
def atan(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g / (1 + x**2)


@vjp("Sinh", elementwise=True, non_finite=somewhere)
def sinh(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * s.op.Cosh(x)


@vjp("Cosh", elementwise=True, non_finite=somewhere)
def cosh(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * s.op.Sinh(x)


@vjp("Tanh", elementwise=True)
def tanh(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * (1 - s.y**2)


@vjp("Asinh", elementwise=True)
def asinh(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g / s.op.Sqrt(x**2 + 1)


@vjp("Acosh", elementwise=True, singular=somewhere)
def acosh(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g / s.op.Sqrt(x**2 - 1)


@vjp("Atanh", elementwise=True, singular=somewhere)
def atanh(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g / (1 - x**2)
