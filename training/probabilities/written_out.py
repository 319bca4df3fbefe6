"""Recognises softmax, log-softmax and sigmoid where a model spells them out in simpler operators."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.operators import numbers
from onnx_autodiff.training.probabilities.forms import Probabilities, given, sigmoid
from onnx_autodiff.training.probabilities.trace import Trace

# A number up to this, added to a probability or bounding it, only guards against 0 and is ignored.
EPSILON = 1.01e-4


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


def _affine_step(trace: Trace, value: ir.Value) -> Affine | None:
    if (negated := trace.operand(value, "Neg")) is not None:
        return Affine(negated, -1)
    with trace.recording():  # Only a look: a sum or product of two tensors is not skipped.
        node = trace.node(value, "Add", "Sub", "Mul", "Div")
        fixed = [i for i, x in enumerate(node.inputs if node else ()) if trace.number(x) is not None]
    if node is None or not fixed:
        return None
    trace.source(value)
    x, number = operands(node)[1 - fixed[-1]], trace.number(node.inputs[fixed[-1]]) or 0.0
    if facts_of(x).shape != facts_of(node.outputs[0]).shape:
        return None
    match node.op_type, fixed[-1]:
        case "Add", _:
            return Affine(x, 1, number)
        case "Sub", side:
            return Affine(x, 1, -number) if side else Affine(x, -1, number)
        case "Mul", _:
            return Affine(x, number)
    return Affine(x, 1 / number) if fixed[-1] and number else None


def quotient(trace: Trace, value: ir.Value) -> tuple[ir.Value | None, ir.Value] | None:
    """The dividend, which is None for 1, and the divisor."""
    if (divisor := _inverted(trace, value)) is not None:
        return None, divisor
    if (node := trace.node(value, "Div")) is not None:
        return node.inputs[0], operands(node)[1]
    for dividend, inverse in trace.pairs(value, "Mul"):
        if (divisor := _inverted(trace, _unbroadcast(trace, inverse, "Expand"))) is not None:
            return dividend, divisor
    return None


def _inverted(trace: Trace, value: ir.Value) -> ir.Value | None:
    if (node := trace.node(value, "Div")) is not None and trace.number(node.inputs[0]) == 1:
        return node.inputs[1]
    if (node := trace.node(value, "Pow")) is not None and trace.number(node.inputs[1]) == -1:
        return node.inputs[0]
    return trace.operand(value, "Reciprocal")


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
    x = trace.operand(_without_first_power(trace, total.operand), "Abs")
    return Reduction(dividend, total.axes) if trace.same(x, dividend) else None


def _without_first_power(trace: Trace, value: ir.Value) -> ir.Value:
    """PyTorch exports a 1-norm by the general formula."""
    node = trace.node(value, "Pow")
    return operands(node)[0] if node is not None and trace.number(node.inputs[1]) == 1 else value


def log_softmax(trace: Trace, value: ir.Value) -> Reduction | None:
    """x - log(sum(exp(x))), where the maximum may be taken out of the sum and added again."""
    if (node := trace.node(value, "Sub")) is None:
        return None
    x, subtracted = operands(node)
    if (total := _log_sum_exp(trace, subtracted)) is not None:
        return total if trace.same(total.operand, x) else None
    for shift, rest in trace.pairs(_unbroadcast(trace, subtracted, "Expand"), "Add"):
        if (total := _log_sum_exp(trace, rest)) and (shifted := trace.node(total.operand, "Sub")):
            added, taken = (_unbroadcast(trace, m, *_VIEWS) for m in (shift, operands(shifted)[1]))
            return total if trace.same(shifted.inputs[0], x) and trace.same(added, taken) else None
    return None


def _log_sum_exp(trace: Trace, value: ir.Value) -> Reduction | None:
    if (total := reduction(trace, value, "ReduceLogSumExp")) is not None:
        return total
    total = reduction(trace, value, "ReduceLogSum") or reduction(trace, value, "ReduceSum", logarithm=True)
    exponent = None if total is None else trace.operand(total.operand, "Exp")
    return None if total is None or exponent is None else Reduction(exponent, total.axes)


_VIEWS = ("Expand", "Tile", "Reshape", "Unsqueeze", "Squeeze")


def reduction(trace: Trace, value: ir.Value, *operators: str, logarithm: bool = False) -> Reduction | None:
    """Where `value` is such a reduction, or its `logarithm`, and broadcasts back along the reduced axes."""
    value = _unbroadcast(trace, unguarded(trace, _unbroadcast(trace, value, "Expand", "Tile")), "Expand")
    inner = _unbroadcast(trace, value, *_VIEWS)
    if logarithm:
        if (argument := trace.operand(inner, "Log")) is None:
            return None
        inner = _unbroadcast(trace, argument, *_VIEWS)
    node = trace.node(_without_first_power(trace, unguarded(trace, inner)), *operators)
    if node is None or not (axes := reduced_axes(node)):
        return None
    whole, kept = facts_of(operands(node)[0]).shape or (), facts_of(value).shape
    if kept is None or len(kept) > len(whole):
        return None
    kept = (1,) * (len(whole) - len(kept)) + kept
    ones = [axis for axis in range(-len(whole), 0) if kept[axis] == 1 and whole[axis] != 1]
    return Reduction(operands(node)[0], axes) if ones == [a for a in axes if whole[a] != 1] else None


def reduced_axes(node: ir.Node) -> list[int] | None:
    """Counted from the end, if they are known."""
    x, *listed = operands(node)
    rank = facts_of(x).rank
    if not rank:
        return None
    if is_op(node, "GlobalAveragePool"):
        return list(range(2 - rank, 0))
    axes = numbers(facts_of(listed[0])) if listed else []
    if axes == [] and not node.attributes.get_int("noop_with_empty_axes", 0):
        axes = list(range(rank))
    return None if axes is None else sorted(axis % rank - rank for axis in axes)


def _unbroadcast(trace: Trace, value: ir.Value, *operators: str) -> ir.Value:
    while (operand := trace.operand(value, *operators)) is not None:
        value = operand
    return value


def unguarded(trace: Trace, total: ir.Value) -> ir.Value:
    """A tensor without what keeps a sum from 0: an epsilon, or a number that steps in where the sum is 0."""
    for operator in "Add", "Max", "Clip":
        for x, guard in trace.pairs(total, operator):
            if (number := trace.number(guard)) is not None and 0 <= number <= EPSILON:
                return x
    for x, guard in trace.pairs(total, "Add"):
        indicator = affine(trace, guard)
        if not indicator.offset and _tests_sum(trace, trace.operand(indicator.base, "Cast")):
            return x
    if (choice := trace.node(total, "Where")) is not None and _tests_sum(trace, choice.inputs[0]):
        return operands(choice)[2]
    return total


def _tests_sum(trace: Trace, condition: ir.Value | None) -> bool:
    """Whether it is `sum == 0` or `not sum`."""
    tested = [x for x, zero in trace.pairs(condition, "Equal") if trace.number(zero) == 0]
    negated = trace.operand(trace.operand(condition, "Not"), "Cast")
    return any(trace.node(x, "ReduceSum", "ReduceL1") for x in (*tested, negated))
