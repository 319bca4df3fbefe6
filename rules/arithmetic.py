"""Elementwise operators of several operands. The walk undoes their broadcasting."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.expr import Expr
from onnx_autodiff.compiler.registry import Grads, Selected, vjp
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.site import Site
from onnx_autodiff.rules.ranges import at_zero, positive


@vjp("Add", "Sum", elementwise=True)
def add(s: Site, g: Expr, *terms: Expr) -> Grads:
    for x in terms:
        yield x, g


@vjp("Mean", elementwise=True)
def mean(s: Site, g: Expr, *terms: Expr) -> Grads:
    yield from add(s, g / len(terms), *terms)


@vjp("Sub", elementwise=True)
def sub(s: Site, g: Expr, a: Expr, b: Expr) -> Grads:
    yield a, g
    yield b, -g


@vjp("Mul", elementwise=True)
def mul(s: Site, g: Expr, a: Expr, b: Expr) -> Grads:
    for x, other in (a, b), (b, a):
        if s.needs(x):
            yield x, g * other


@vjp("Div", elementwise=True, singular=at_zero(1))
def div(s: Site, g: Expr, a: Expr, b: Expr) -> Grads:
    yield a, g / b
    if s.needs(b):
        yield b, -(g / b * s.y)


@vjp("Mod", elementwise=True)
def mod(s: Site, g: Expr, a: Expr, b: Expr, *, fmod: int = 0) -> Grads:
    yield a, g
    yield b, g * s.op.Round((s.y - a) / b)


def _steep_at_zero(node: ir.Node) -> bool:
    base, exponent = node.inputs
    known = None if exponent is None else facts_of(exponent).constant
    return not positive(base) and (known is None or bool((known < 1).any()))


@vjp("Pow", elementwise=True, singular=_steep_at_zero)
def power(s: Site, g: Expr, base: Expr, exponent: Expr) -> Grads:
    if s.needs(base):
        if exponent.constant is not None and exponent.constant.size == 1 and not s.needs(exponent):
            n = float(exponent.constant.item())
            yield base, g * n if n == 1 else g * (n * base ** (n - 1)) if n else s.op.zeros_like(g)
        else:
            e = exponent.cast(base.dtype)
            # At exponent 0 this takes the 0th power and not the -1st, which is infinite at base 0.
            yield base, g * e * base ** (e - 1 + e.equals(0).cast(e.dtype))
    if s.needs(exponent):
        b, y, gy = (x.cast(exponent.dtype) for x in (base, s.y, g))
        zero = b.equals(0)
        yield exponent, gy * s.op.where(zero, 0, y) * s.op.Log(b + zero.cast(b.dtype))


@vjp("Where", elementwise=True)
def where(s: Site, g: Expr, condition: Expr, a: Expr, b: Expr) -> Grads:
    yield a, Selected(g, condition)
    yield b, Selected(g, ~condition)


@vjp("Max", "Min", elementwise=True, picks=True)
def extremum(s: Site, g: Expr, *operands: Expr) -> Grads:
    wins = [x.equals(s.y) for x in operands]
    if s.context.options.ties == "first":
        wins = _first_only(wins)
    if s.context.options.ties == "split" and len(operands) > 1:
        winners = functools.reduce(operator.add, (win.cast(g.dtype) for win in wins))
        # Nothing equals a NaN result.
        g = g / s.op.Max(winners, 1)
    for x, win in zip(operands, wins, strict=True):
        if s.needs(x):
            yield x, s.keep(g, win)


def _first_only(wins: Sequence[Expr]) -> list[Expr]:
    earlier = [functools.reduce(operator.or_, wins[:i]) for i in range(1, len(wins))]
    return [wins[0], *(win & ~taken for win, taken in zip(wins[1:], earlier, strict=True))]


@vjp("Clip", elementwise=True, picks=True)
def clip(s: Site, g: Expr, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Grads:
    unchanged = s.y.equals(x)
    yield x, s.keep(g, unchanged)
    # The upper bound is applied last, so it wins where the bounds cross.
    capped = None if high is None else s.y.equals(_scalar(high)) & ~unchanged
    if s.needs(high) and capped is not None:
        yield high, s.keep(g, capped)
    if s.needs(low):
        yield low, s.keep(g, ~unchanged if capped is None else ~(unchanged | capped))


def _scalar(bound: Expr) -> Expr:
    """onnxruntime also takes a vector of one entry, which must not raise the rank of a scalar."""
    return bound if bound.facts.shape == () else bound.reshape([])


@vjp("PRelu", elementwise=True)
def prelu(s: Site, g: Expr, x: Expr, slope: Expr) -> Grads:
    above = s.keep(g, x > 0)
    below = s.keep(g, x <= 0) if s.unbounded else g - above
    yield x, above + below * slope
    yield slope, below * x
