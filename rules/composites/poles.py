"""Functions that exporters write out with a pole or an overflow inside, which the function itself lacks.

Their parts give 0 times infinity there, and the true derivative is neither 0 nor NaN.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.guards import without_nan
from onnx_autodiff.compiler.autodiff.registry import RULES, Composite, Grads, Rule, composite
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr, widened
from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.rules.composites.layers import Trace, Value, either_way, is_number, keeps_shape, number_in
from onnx_autodiff.rules.elementwise.unary import over_norm

_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


@composite("Atan")
def arctangent_of_quotient(node: ir.Node) -> Composite | None:
    """atan(factor * a / b), the core of atan2."""
    trace = Trace(node)
    quotient, factor = _without_factor(trace, node.inputs[0])
    a, b = trace.inputs(quotient, "Div")
    for dividend, inverse in either_way(trace.inputs(quotient, "Mul")):
        is_power = is_number(Trace(node).inputs(inverse, "Pow")[1], -1)
        if (divisor := trace.input(inverse, "Pow" if is_power else "Reciprocal")) is not None:
            a, b = dividend, divisor
            break
    if a is None:
        return None
    return Composite(Rule(_atan2, elementwise=True), [a, b], trace.nodes, {"factor": factor})


def _without_factor(trace: Trace, value: Value) -> tuple[Value, float]:
    """`x` and a fixed number, where `value` is their product."""
    if (x := trace.input(value, "Neg")) is not None:
        x, factor = _without_factor(trace, x)
        return x, -factor
    for x, other in either_way(trace.inputs(value, "Mul")):
        is_inverse = x is not None and is_op(x.producer(), "Reciprocal", "Pow")
        if (number := number_in(other)) and keeps_shape(x, trace.nodes[0]) and not is_inverse:
            x, factor = _without_factor(trace, x)
            return x, number * factor
    x = trace.input(value, "Identity") or trace.input(value, "Cast")
    is_copy = x is not None and facts_of(x).dtype in _FLOATS
    return _without_factor(trace, x) if is_copy else (value, 1.0)


def _atan2(s: Site, g: Expr, a: Expr, b: Expr, *, factor: float) -> Grads:
    y, x = widened(a), widened(b)
    scaled = over_norm(s, g.cast(x.dtype) * factor, x**2 + (factor * y) ** 2)
    yield a, (scaled * x).cast(a.dtype)
    yield b, (-scaled * y).cast(b.dtype)


@composite("Log")
def softplus(node: ir.Node) -> Composite | None:
    """log(1 + exp(x))"""
    trace = Trace(node)
    x = trace.input(trace.beside(node.inputs[0], "Add", 1), "Exp")
    return Composite(RULES["Softplus"], [x], trace.nodes) if keeps_shape(x, node) else None


@composite("Log")
def log_of_sigmoid(node: ir.Node) -> Composite | None:
    trace = Trace(node)
    x = trace.input(node.inputs[0], "Sigmoid")
    return None if x is None else Composite(Rule(_log_sigmoid, elementwise=True), [x], trace.nodes)


def _log_sigmoid(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * s.op.Sigmoid(-x)


@composite("Log")
def log_of_softmax(node: ir.Node) -> Composite | None:
    trace = Trace(node)
    if (x := trace.input(node.inputs[0], "Softmax")) is None:
        return None
    axis = trace.nodes[-1].attributes.get_int("axis", -1)
    return Composite(RULES["LogSoftmax"], [x], trace.nodes, {"axis": axis})


@composite("Softmax")
def softmax_of_log(node: ir.Node) -> Composite | None:
    """softmax(log(x) + bias), which is x exp(bias) over its sum, and so smooth where an entry of x is 0."""
    scores, axis = node.inputs[0], node.attributes.get_int("axis", -1)
    outer = Trace(node)
    for logarithm, bias in [(scores, None), *either_way(outer.inputs(scores, "Add"))]:
        trace = Trace(*outer.nodes)
        if (x := trace.input(logarithm, "Log")) is not None and facts_of(x).shape is not None:
            return Composite(Rule(_normalising, reduces=True), [x, bias], trace.nodes, {"axis": axis})
    return None


def _normalising(s: Site, g: Expr, x: Expr, bias: Expr | None = None, *, axis: int) -> Grads:
    y, wide = widened(s.y), widened(x)
    centred = widened(g) - (widened(g) * y).sum(axis, keepdims=True)
    if bias is None:
        slope = over_norm(s, centred, wide.sum(axis, keepdims=True))
    else:
        # y / x, through the logarithm of the sum, which the largest weight gives.
        scores = s.op.Log(wide) + widened(bias)
        top = scores.reduce("ReduceMax", axis, keepdims=True)
        largest = y.reduce("ReduceMax", axis, keepdims=True)
        slope = centred * without_nan(s.op.Exp(widened(bias) - top) * largest)
        yield bias, (centred * y).cast(g.dtype).sum_to(bias)
    yield x, slope.cast(g.dtype).sum_to(x)
