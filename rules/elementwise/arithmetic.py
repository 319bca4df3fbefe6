"""Elementwise operators of several operands. The walk undoes their broadcasting.

A selection is made again here, from the very tensors that it is compared with. The saved output will not do:
onnxruntime skips float16's rounding for some readers, and a recomputed operand differs in its last bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Grads, Selected, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr, widened
from onnx_autodiff.compiler.graph.graphs import operands
from onnx_autodiff.compiler.shapes.facts import Array, facts_of
from onnx_autodiff.rules.common.signs import (
    at_zero,
    below_zero,
    is_cubic,
    is_norm_at_zero,
    positive,
    steep_root,
)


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


@vjp("Mul", elementwise=True, non_finite=is_cubic)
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


def _exponents(node: ir.Node) -> Array | None:
    return facts_of(operands(node)[1]).constant


def _steep_at_zero(node: ir.Node) -> bool:
    exponents = _exponents(node)
    if exponents is None or (exponents < 0).any():
        return not positive(node.inputs[0])
    return bool((exponents < 1).any()) and steep_root(node)


def _overflows_or_is_complex(node: ir.Node) -> bool:
    exponents = _exponents(node)
    return exponents is None or bool((exponents > 2).any() or ((exponents % 1).any() and below_zero(node)))


@vjp("Pow", elementwise=True, singular=_steep_at_zero, non_finite=_overflows_or_is_complex)
def power(s: Site, g: Expr, base: Expr, exponent: Expr) -> Grads:
    if s.needs(base):
        known = None if s.needs(exponent) else exponent.constant
        n = float(known.item()) if known is not None and known.size == 1 else None
        if (n is None or 0 < n < 1) and is_norm_at_zero(base.source):
            b = widened(base)
            e = exponent.cast(b.dtype)
            flat = b.equals(0) & (e >= 0) & (e < 1)
            yield base, s.mask(g, ~flat) * (e * (b + flat.cast(b.dtype)) ** (e - 1)).cast(g.dtype)
        elif n is None:
            e = exponent.cast(base.dtype)
            # At exponent 0 this takes the 0th power and not the -1st, which is infinite at base 0.
            yield base, g * e * base ** (e - 1 + e.equals(0).cast(e.dtype))
        else:
            yield base, g * n if n == 1 else g * (n * base ** (n - 1)) if n else s.op.zeros_like(g)
    if s.needs(exponent):
        b, y, gy = (x.cast(exponent.dtype) for x in (base, s.y, g))
        zero = b.equals(0)
        yield exponent, gy * s.op.where(zero, 0, y) * s.op.Log(b + zero.cast(b.dtype))


@vjp("Where", elementwise=True, selects=True)
def where(s: Site, g: Expr, condition: Expr, a: Expr, b: Expr) -> Grads:
    yield a, Selected(g, condition)
    yield b, Selected(g, ~condition)


@vjp("Max", "Min", elementwise=True, selects=True)
def extremum(s: Site, g: Expr, *candidates: Expr) -> Grads:
    wide = [widened(x) for x in candidates]
    wins = [x.equals(s.op.emit(s.node.op_type, *wide)) for x in wide]
    if s.context.options.ties == "first":
        wins = _first_only(wins)
    if s.context.options.ties == "split" and len(candidates) > 1:
        winners = functools.reduce(operator.add, (win.cast(g.dtype) for win in wins))
        # Nothing equals a NaN result.
        g = g / s.op.Max(winners, 1)
    for x, win in zip(candidates, wins, strict=True):
        if s.needs(x):
            yield x, s.mask(g, win)


def _first_only(wins: Sequence[Expr]) -> list[Expr]:
    earlier = [functools.reduce(operator.or_, wins[:i]) for i in range(1, len(wins))]
    return [wins[0], *(win & ~taken for win, taken in zip(wins[1:], earlier, strict=True))]


@vjp("Clip", elementwise=True, selects=True)
def clip(s: Site, g: Expr, x: Expr, low: Expr | None = None, high: Expr | None = None) -> Grads:
    wide, floor, ceiling = widened(x), _scalar(low), _scalar(high)
    y = s.op.Clip(wide, floor, ceiling)
    unchanged = y.equals(wide)
    yield x, s.mask(g, unchanged)
    # The upper bound is applied last, so it wins where the bounds cross.
    capped = None if ceiling is None else y.equals(ceiling) & ~unchanged
    if s.needs(high) and capped is not None:
        yield high, s.mask(g, capped)
    if s.needs(low):
        yield low, s.mask(g, ~unchanged if capped is None else ~(unchanged | capped))


def _scalar(bound: Expr | None) -> Expr | None:
    """Return a bound as a scalar.

    onnxruntime also takes a vector of one entry, which would raise the rank.
    """
    return None if bound is None else widened(bound if bound.facts.shape == () else bound.reshape([]))


@vjp("PRelu", elementwise=True)
def prelu(s: Site, g: Expr, x: Expr, slope: Expr) -> Grads:
    above = s.mask(g, x > 0)
    below = s.mask(g, x <= 0) if s.unbounded else g - above
    yield x, above + below * slope
    yield slope, below * x
