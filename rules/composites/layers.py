"""Decompositions that exporters write out, recognised so that each is differentiated as one operator.

The forward nodes stay as they are. The gradient skips from the last of them to the pattern's inputs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import MATCHERS, RULES, Composite, Grads, Rule, composite
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.compiler.shapes.operators import numbers
from onnx_autodiff.rules.elementwise.activation import GELU_CUBIC, GELU_SLOPE

Value = ir.Value | None


class Trace:
    """Steps backwards through a pattern, and remembers the nodes on the way."""

    def __init__(self, *nodes: ir.Node) -> None:
        self.nodes = list(nodes)

    def inputs(self, value: Value, op_type: str, count: int = 2) -> list[Value]:
        """The inputs of the producer of `value` if that is an `op_type`, and otherwise Nones."""
        node = None if value is None else value.producer()
        if node is None or not is_op(node, op_type) or node.graph is not self.nodes[0].graph:
            return [None] * count
        self.nodes.append(node)
        return [*node.inputs, *[None] * count][:count]

    def input(self, value: Value, op_type: str) -> Value:
        return self.inputs(value, op_type)[0]

    def beside(self, value: Value, op_type: str, number: float) -> Value:
        """`x`, where `value` is `x + number` or `x * number`."""
        return next(
            (x for x, other in either_way(self.inputs(value, op_type)) if is_number(other, number)), None
        )

    def scaled(self, value: Value, factor: float) -> Value:
        x, divisor = self.inputs(value, "Div")
        return x if is_number(divisor, 1 / factor) else self.beside(value, "Mul", factor)

    def base(self, value: Value, exponent: int) -> Value:
        """`x`, where `value` is `x ** exponent`, written as a power or as a product."""
        x, power = self.inputs(value, "Pow")
        if x is not None:
            return x if is_number(power, exponent) else None
        for x, rest in either_way(self.inputs(value, "Mul")):
            if x is (rest if exponent == 2 else self.base(rest, exponent - 1)):
                return x
        return None

    def averaged(self, value: Value) -> tuple[Value, int]:
        """`x` and `axis`, where `value` is the mean of `x` over all axes from the negative `axis` on."""
        x, axes = self.inputs(value, "ReduceMean")
        listed = None if axes is None else numbers(facts_of(axes))
        rank = None if x is None else facts_of(x).rank
        if not listed or not rank or self.nodes[-1].attributes.get_int("keepdims", 1) != 1:
            return None, 0
        return (
            (x, -len(listed))
            if {a % rank for a in listed} == set(range(rank - len(listed), rank))
            else (None, 0)
        )


def either_way(pair: list[Value]) -> Iterator[tuple[Value, Value]]:
    yield from [(pair[0], pair[1]), (pair[1], pair[0])] if pair[0] is not None else []


def number_in(value: Value) -> float | None:
    constant = None if value is None else facts_of(value).constant
    return float(constant.item()) if constant is not None and constant.size == 1 else None


def is_number(value: Value, number: float) -> bool:
    found = number_in(value)
    return found is not None and math.isclose(found, number, rel_tol=1e-6)


def keeps_shape(x: Value, node: ir.Node) -> bool:
    shape = None if x is None else facts_of(x).shape
    return shape is not None and shape == facts_of(node.outputs[0]).shape


@composite("Div")
def standardising(node: ir.Node) -> Composite | None:
    """(x - mean) / sqrt(variance + epsilon)"""
    trace = Trace(node)
    centred, deviation = node.inputs
    x, mean = trace.inputs(centred, "Sub")
    averaged, axis = trace.averaged(mean)
    if x is None or averaged is not x or not keeps_shape(x, node):
        return None
    for variance, epsilon in either_way(trace.inputs(trace.input(deviation, "Sqrt"), "Add")):
        squares, again = trace.averaged(variance)
        if again == axis and number_in(epsilon) is not None and trace.base(squares, 2) is centred:
            keywords = {"axis": axis, "epsilon": number_in(epsilon)}
            return Composite(RULES["LayerNormalization"], [x], trace.nodes, keywords)
    return None


@composite("Mul", "Add")
def layer_norm(node: ir.Node) -> Composite | None:
    """A standardised tensor times a scale, and that plus a bias."""
    before, matcher = ("Div", standardising) if node.op_type == "Mul" else ("Mul", layer_norm)
    for value, parameter in either_way(list(node.inputs)):
        producer = None if value is None else value.producer()
        if producer is None or not is_op(producer, before) or producer.graph is not node.graph:
            continue
        inner = matcher(producer)
        if inner is not None and keeps_shape(inner.inputs[0], node):
            return Composite(inner.rule, [*inner.inputs, parameter], [node, *inner.nodes], inner.keywords)
    return None


@composite("Mul")
def gelu(node: ir.Node) -> Composite | None:
    """0.5 * x * (1 + erf(x / sqrt(2))), or its approximation with tanh, multiplied in any order."""
    for pair, third in either_way(list(node.inputs)):
        trace = Trace(node)
        factors = [x for x in (*trace.inputs(pair, "Mul"), third) if x is not None and not is_number(x, 0.5)]
        if len(factors) != 2 or len(trace.nodes) != 2:
            continue
        for x, gate in either_way(list(factors)):
            inside = Trace(*trace.nodes)
            curve = inside.beside(gate, "Add", 1)
            if not keeps_shape(x, node):
                continue
            if inside.scaled(inside.input(curve, "Erf"), math.sqrt(0.5)) is x:
                return Composite(RULES["Gelu"], [x], inside.nodes)
            polynomial = inside.scaled(inside.input(curve, "Tanh"), GELU_SLOPE)
            for linear, cubic in either_way(inside.inputs(polynomial, "Add")):
                if linear is x and inside.base(inside.scaled(cubic, GELU_CUBIC), 3) is x:
                    return Composite(RULES["Gelu"], [x], inside.nodes, {"approximate": "tanh"})
    return None


@composite("Mul")
def swish(node: ir.Node) -> Composite | None:
    """x * sigmoid(x)"""
    for x, gate in either_way(list(node.inputs)):
        trace = Trace(node)
        if trace.input(gate, "Sigmoid") is x:
            return Composite(RULES["Swish"], [x], trace.nodes)
    return None


@composite("Div", "Reciprocal")
def sigmoid(node: ir.Node) -> Composite | None:
    """1 / (1 + exp(-x)), whose parts give 0 times infinity far below 0."""
    trace = Trace(node)
    *numerator, divisor = node.inputs
    x = trace.input(trace.input(trace.beside(divisor, "Add", 1), "Exp"), "Neg")
    if not all(is_number(value, 1) for value in numerator) or not keeps_shape(x, node):
        return None
    return Composite(RULES["Sigmoid"], [x], trace.nodes)


@composite("Where")
def safe_softmax(node: ir.Node) -> Composite | None:
    """A Softmax whose fully masked rows are set to 0. From that result, its rule gives them 0 too."""
    condition, fill, weights = node.inputs
    trace = Trace(node)
    if (
        trace.input(condition, "IsNaN") is not weights
        or not is_number(fill, 0)
        or not keeps_shape(weights, node)
    ):
        return None
    x = trace.input(weights, "Softmax")
    axis = trace.nodes[-1].attributes.get_int("axis", -1)
    return None if x is None else Composite(RULES["Softmax"], [x], trace.nodes, {"axis": axis})


@composite("Mul")
def rms_norm(node: ir.Node) -> Composite | None:
    """x * (1 / sqrt(mean(x ** 2) + epsilon)) * scale, or with a quotient."""
    for unit, scale in either_way(list(node.inputs)):
        trace = Trace(node)
        x, root = trace.inputs(unit, "Div")
        for factor, inverse in either_way(trace.inputs(unit, "Mul")):
            if (found := trace.input(inverse, "Reciprocal")) is not None:
                x, root = factor, found
        for mean, epsilon in either_way(trace.inputs(trace.input(root, "Sqrt"), "Add")):
            squares, axis = trace.averaged(mean)
            if keeps_shape(x, node) and number_in(epsilon) is not None and trace.base(squares, 2) is x:
                keywords = {"axis": axis, "epsilon": number_in(epsilon)}
                return Composite(RULES["RMSNormalization"], [x, scale], trace.nodes, keywords)
    return None


@composite("MatMul")
def attention(node: ir.Node) -> Composite | None:
    """softmax(scores) @ values"""
    weights, values = node.inputs
    producer = None if weights is None else weights.producer()
    if weights is None or producer is None or producer.graph is not node.graph:
        return None
    inner = safe_softmax(producer) if is_op(producer, "Where") else None
    if is_op(producer, "Softmax") and not any(matcher(producer) for matcher in MATCHERS["Softmax"]):
        inner = Composite(RULES["Softmax"], producer.inputs, [producer], attribute_values(producer))
    shapes = [() if x is None else facts_of(x).shape or () for x in (weights, values, node.outputs[0])]
    if inner is None or len(shapes[0]) < 3 or len({shape[:-2] for shape in shapes}) > 1:
        return None
    if inner.keywords.get("axis", -1) % len(shapes[0]) != len(shapes[0]) - 1:
        return None
    return Composite(
        Rule(_attend, reduces=True), [*inner.inputs, values], [node, *inner.nodes], {"weights": weights}
    )


def _attend(s: Site, g: Expr, scores: Expr, values: Expr, *, weights: ir.Value) -> Grads:
    p, y = s.read(weights), s.y
    if s.needs(scores):
        # Softmax's sum(p * dp) equals sum(g * y), which is over the head's width and not the length.
        yield scores, p * (g @ values.mT - (g * y).sum(-1, keepdims=True))
    if s.needs(values):
        yield values, p.mT @ g
