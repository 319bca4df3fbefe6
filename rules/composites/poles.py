"""Functions that exporters write out with a pole or an overflow inside, which the function itself lacks.

Their parts give 0 times infinity there, and the true derivative is neither 0 nor NaN.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.guards import without_nan
from onnx_autodiff.compiler.autodiff.registry import Composite, Grads, Rule, composite
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr, widened
from onnx_autodiff.compiler.build.match import Reader
from onnx_autodiff.compiler.build.pattern import Axis, Pattern, Scalar, Tensor, formula, ops
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.rules.composites.formulas import formula_of, keeps_shape
from onnx_autodiff.rules.elementwise.unary import over_norm

_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


@formula
def _quotient(a: Tensor, b: Tensor) -> Pattern:
    return a / b


@formula
def _multiple(x: Tensor, factor: Scalar) -> Pattern:
    scaled = (x * factor).where(lambda y, found: found["factor"] != 0 and keeps_shape(y, found))
    return -x | scaled | ops.Cast(x).where(lambda _, found: facts_of(found["x"]).dtype in _FLOATS)


@composite("Atan")
def arctangent_of_quotient(node: ir.Node) -> Composite | None:
    """atan(factor * a / b), the core of atan2. The factor may come in several steps."""
    (value,), nodes, factor = operands(node), [node], 1.0
    reader = Reader(node.graph)
    while (found := _quotient.match(value, reader)) is None:
        if (step := _multiple.match(value, reader)) is None:
            return None
        value, nodes = step["x"], nodes + step.nodes
        factor *= -1 if is_op(nodes[-1], "Neg") else step.get("factor") or 1
    rule = Rule(_atan2, elementwise=True)
    return Composite(rule, [found["a"], found["b"]], nodes + found.nodes, {"factor": factor})


def _atan2(s: Site, g: Expr, a: Expr, b: Expr, *, factor: float) -> Grads:
    y, x = widened(a), widened(b)
    scaled = over_norm(s, g.cast(x.dtype) * factor, x**2 + (factor * y) ** 2)
    yield a, (scaled * x).cast(a.dtype)
    yield b, (-scaled * y).cast(b.dtype)


@formula_of("Softplus", when=keeps_shape)
def softplus(x: Tensor) -> Pattern:
    return ops.Log(1 + ops.Exp(x))


def _log_sigmoid(s: Site, g: Expr, x: Expr) -> Grads:
    yield x, g * s.op.Sigmoid(-x)


@formula_of(Rule(_log_sigmoid, elementwise=True))
def log_of_sigmoid(x: Tensor) -> Pattern:
    return ops.Log(ops.Sigmoid(x))


@formula_of("LogSoftmax")
def log_of_softmax(x: Tensor, axis: Axis) -> Pattern:
    return ops.Log(ops.Softmax(x, axis=axis))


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


@formula_of(Rule(_normalising, reduces=True), when=lambda _, found: facts_of(found["x"]).shape is not None)
def softmax_of_log(x: Tensor, bias: Tensor, axis: Axis) -> Pattern:
    """This is x exp(bias) over its sum, and so smooth where an entry of x is 0."""
    return ops.Softmax(ops.Log(x) | ops.Log(x) + bias, axis=axis)
