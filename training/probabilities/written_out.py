"""Recognises softmax, log-softmax and sigmoid where a model spells them out in simpler operators."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.build.pattern import Pattern, Scalar, Tensor, formula, ops, through
from onnx_autodiff.compiler.graph.graphs import operands
from onnx_autodiff.compiler.graph.op_sets import BROADCASTS, RESHAPES
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.operators import reduced_axes
from onnx_autodiff.training.probabilities.forms import Probabilities, given, sigmoid
from onnx_autodiff.training.probabilities.trace import Trace

# A number up to this, added to a probability or bounding it, only guards against 0 and is ignored.
EPSILON = 1.01e-4
_SPREADING = (*RESHAPES, *BROADCASTS)


class Affine(NamedTuple):
    """factor * base + offset"""

    base: ir.Value
    factor: float = 1.0
    offset: float = 0.0


class Reduction(NamedTuple):
    operand: ir.Value
    # Counted from the end.
    axes: list[int]


def affine(trace: Trace, value: ir.Value) -> Affine:
    """`value` without the arithmetic with fixed numbers that it ends in."""
    found = Affine(value)
    while (step := _affine_step(trace, found.base)) is not None:
        found = Affine(step.base, found.factor * step.factor, found.factor * step.offset + found.offset)
    return found


@formula
def _arithmetic(
    x: Tensor, added: Scalar, subtracted: Scalar, minuend: Scalar, factor: Scalar, divisor: Scalar
) -> Pattern:
    divided = ops.Div(x, divisor).where(lambda _, found: found["divisor"] != 0)
    return (x + added | x - subtracted | minuend - x | x * factor | divided).where(
        lambda _, found: facts_of(found["x"]).shape == facts_of(found.passed[-1]).shape
    )


def _affine_step(trace: Trace, value: ir.Value) -> Affine | None:
    if (negated := trace.operand(value, "Neg")) is not None:
        return Affine(negated, -1)
    found = trace.match(_arithmetic, value)
    match found and found.captured:
        case {"x": x, "added": number}:
            return Affine(x, 1, number)
        case {"x": x, "subtracted": number}:
            return Affine(x, 1, -number)
        case {"x": x, "minuend": number}:
            return Affine(x, -1, number)
        case {"x": x, "factor": number}:
            return Affine(x, number)
        case {"x": x, "divisor": number}:
            return Affine(x, 1 / number)
    return None


@formula
def _fraction(dividend: Tensor, divisor: Tensor) -> Pattern:
    return 1 / divisor | ops.Div(dividend, divisor) | dividend * through(1 / divisor, "Expand")


def quotient(trace: Trace, value: ir.Value) -> tuple[ir.Value | None, ir.Value] | None:
    """Return the dividend, which is None for 1, and the divisor."""
    found = trace.match(_fraction, value)
    return None if found is None else (found.get("dividend"), found["divisor"])


def logistic(trace: Trace, dividend: ir.Value | None, divisor: ir.Value) -> Probabilities | None:
    """1 / (1 + exp(-x)), or exp(x) / (1 + exp(x))."""
    power, factor, offset = affine(trace, divisor)
    if (factor, offset) != (1, 1) or (exponent := trace.operand(power, "Exp")) is None:
        return None
    if dividend is None:
        return sigmoid(lambda op: -given(exponent)(op))
    return sigmoid(given(exponent)) if trace.same(dividend, power) else None


def share_of_total(trace: Trace, dividend: ir.Value | None, divisor: ir.Value) -> Reduction | None:
    """The sum, where the quotient is x / sum(x)."""
    if dividend is None or (total := reduction(trace, divisor, "ReduceSum")) is None:
        return None
    is_share = trace.same(total.operand, dividend) or trace.same(total.operand, unguarded(trace, dividend))
    return total if is_share else None


def share_of_norm(trace: Trace, dividend: ir.Value | None, divisor: ir.Value) -> Reduction | None:
    """The sum, where the quotient is x / sum(abs(x))."""
    if (total := reduction(trace, divisor, "ReduceL1")) is not None:
        return total if trace.same(total.operand, dividend) else None
    if dividend is None or (total := reduction(trace, divisor, "ReduceSum")) is None:
        return None
    found = trace.match(_magnitude, total.operand)
    return Reduction(dividend, total.axes) if found and trace.same(found["x"], dividend) else None


@formula
def _magnitude(x: Tensor) -> Pattern:
    """PyTorch exports a 1-norm by the general formula."""
    return ops.Abs(x) | ops.Abs(x) ** 1


@formula
def _first_power(x: Tensor) -> Pattern:
    return x**1


def log_softmax(trace: Trace, value: ir.Value) -> Reduction | None:
    """x - log(sum(exp(x))), where the maximum may be taken out of the sum and added again."""
    if (node := trace.node(value, "Sub")) is None:
        return None
    x, subtracted = operands(node)
    if (total := _log_sum_exp(trace, subtracted)) is not None:
        return total if trace.same(total.operand, x) else None
    for shift, rest in trace.pairs(_unbroadcast(trace, subtracted, "Expand"), "Add"):
        if (total := _log_sum_exp(trace, rest)) and (shifted := trace.node(total.operand, "Sub")):
            added, taken = (_unbroadcast(trace, m, *_SPREADING) for m in (shift, operands(shifted)[1]))
            return total if trace.same(shifted.inputs[0], x) and trace.same(added, taken) else None
    return None


def _log_sum_exp(trace: Trace, value: ir.Value) -> Reduction | None:
    if (total := reduction(trace, value, "ReduceLogSumExp")) is not None:
        return total
    total = reduction(trace, value, "ReduceLogSum") or reduction(trace, value, "ReduceSum", logarithm=True)
    exponent = None if total is None else trace.operand(total.operand, "Exp")
    return None if total is None or exponent is None else Reduction(exponent, total.axes)


def reduction(trace: Trace, value: ir.Value, *operators: str, logarithm: bool = False) -> Reduction | None:
    """Where `value` is such a reduction, or its `logarithm`, and broadcasts back along the reduced axes."""
    value = _unbroadcast(trace, unguarded(trace, _unbroadcast(trace, value, *BROADCASTS)), "Expand")
    inner = _unbroadcast(trace, value, *_SPREADING)
    if logarithm:
        if (argument := trace.operand(inner, "Log")) is None:
            return None
        inner = _unbroadcast(trace, argument, *_SPREADING)
    inner = unguarded(trace, inner)
    node = trace.node(power["x"] if (power := trace.match(_first_power, inner)) else inner, *operators)
    if node is None or not (axes := reduced_axes(node)):
        return None
    whole, kept = facts_of(operands(node)[0]).shape or (), facts_of(value).shape
    if kept is None or len(kept) > len(whole):
        return None
    kept = (1,) * (len(whole) - len(kept)) + kept
    ones = [axis for axis in range(-len(whole), 0) if kept[axis] == 1 and whole[axis] != 1]
    return Reduction(operands(node)[0], axes) if ones == [a for a in axes if whole[a] != 1] else None


def _unbroadcast(trace: Trace, value: ir.Value, *operators: str) -> ir.Value:
    while (operand := trace.operand(value, *operators)) is not None:
        value = operand
    return value


_TOTAL = ops.ReduceSum(...) | ops.ReduceL1(...)
_TOTAL_IS_ZERO = ops.Equal(_TOTAL, 0) | ops.Not(ops.Cast(_TOTAL))


@formula
def _guarded(x: Tensor, epsilon: Scalar, stand_in: Tensor) -> Pattern:
    bounded = x + epsilon | ops.Max(x, epsilon) | ops.Clip(x, epsilon) | ops.Clip(epsilon, x)
    is_small = bounded.where(lambda _, found: 0 <= found["epsilon"] <= EPSILON)
    return is_small | ops.Where(_TOTAL_IS_ZERO, stand_in, x)


def unguarded(trace: Trace, total: ir.Value) -> ir.Value:
    """A tensor without what keeps a sum from 0: an epsilon, or a number that steps in where the sum is 0."""
    if (found := trace.match(_guarded, total)) is not None:
        x: ir.Value = found["x"]
        return x
    for x, guard in trace.pairs(total, "Add"):
        indicator = affine(trace, guard)
        if not indicator.offset and trace.match(ops.Cast(_TOTAL_IS_ZERO), indicator.base):
            return x
    return total
