import onnx_ir as ir
import pytest
from support import parse

from onnx_autodiff.compiler.build.match import Reader
from onnx_autodiff.compiler.build.pattern import (
    Axes,
    Axis,
    Part,
    Scalar,
    Tensor,
    TrailingAxes,
    ops,
    product,
    sqrt,
    through,
)
from onnx_autodiff.compiler.shapes.facts import declared, of_tensor, record

CONSTANTS = """float one = {1}, float two = {2}, float half = {0.5}, float minus_one = {-1},
    float minus_half = {-0.5}, float[2] pair = {2, 2}, int64[1] first = {0}, int64[2] both = {-1, 0}"""
a, b = map(Tensor, "ab")


def result_of(body):
    text = f"g (float[2, 2] u, float[2, 2] v, float[2, 2] w) => (y) <{CONSTANTS}> {{ {body} }}"
    graph = ir.from_proto(parse(text)).graph
    for value in graph.inputs:
        record(value, declared(value))
    for value in graph.initializers.values():
        record(value, of_tensor(value.const_value))
    return graph.outputs[0]


def captured(pattern, body):
    found = pattern.match(result_of(body))
    return found and {name: getattr(value, "name", value) for name, value in found.captured.items()}


@pytest.mark.parametrize(
    ("pattern", "body"),
    [
        (a / b, "y = Div(u, v)"),
        (a / b, "r = Reciprocal(v)  y = Mul(r, u)"),
        (a / b, "r = Div(one, v)  y = Mul(u, r)"),
        (a / b, "r = Pow(v, minus_one)  y = Mul(u, r)"),
        (a / sqrt(b), "r = Pow(v, minus_half)  y = Mul(u, r)"),
        (a / sqrt(b), "r = Pow(v, half)  y = Div(u, r)"),
        (a / sqrt(b), "r = Reciprocal(v)  s = Sqrt(r)  y = Mul(s, u)"),
        (a / 2 - b, "h = Mul(half, u)  y = Sub(h, v)"),
        (a**3 - b, "s = Mul(u, u)  t = Mul(u, s)  y = Sub(t, v)"),
        (product(-a, ops.Exp(b), 2), "n = Neg(u)  e = Exp(v)  t = Mul(two, n)  y = Mul(e, t)"),
        (ops.Exp(a) * b + a, "e = Exp(u)  t = Mul(v, e)  y = Add(u, t)"),
        (ops.Exp(a) - b, "e = Exp(u)  i = Identity(e)  y = Sub(i, v)"),
        (a * a - b, "i = Identity(u)  j = Identity(u)  s = Mul(i, j)  y = Sub(s, v)"),
        (through(a - b, "Flatten", "Neg"), "d = Sub(u, v)  f = Flatten(d)  y = Neg(f)"),
        (ops.Clip(a, b), 'y = Clip(u, v, "")'),
        (ops.Max(a, b, ...), "y = Max(u, v, w)"),
    ],
)
def test_each_spelling_captures_the_same_tensors(pattern, body):
    assert captured(pattern, body) == {"a": "u", "b": "v"}


@pytest.mark.parametrize(
    ("pattern", "body"),
    [
        (a / b, "r = Div(two, v)  y = Mul(u, r)"),
        (a - 1, "y = Sub(one, u)"),
        (a**2, "y = Mul(u, v)"),
        (a * 2, "y = Mul(u, pair)"),
        (a * 2, "y = Div(u, two)"),
        (a + Scalar("n"), "y = Add(u, v)"),
        (a * Scalar("n") + Scalar("n"), "t = Mul(u, two)  y = Add(t, one)"),
        (ops.Max(a, b), "y = Max(u, v, w)"),
        (ops.Clip(a, b), 'y = Clip(u, "", v)'),
        (ops.Exp(a), "y = local.Exp(u)"),
        (ops.ReduceSum(a, keepdims=0), "y = ReduceSum(u)"),
        (ops.ReduceSum(a, ..., axes=TrailingAxes("axis")), "y = ReduceSum(u, first)"),
    ],
)
def test_a_near_miss_does_not_match(pattern, body):
    assert captured(pattern, body) is None


@pytest.mark.parametrize(
    ("pattern", "body", "want"),
    [
        (a + Scalar("n"), "y = Add(half, u)", 0.5),
        (ops.Softmax(a, axis=Axis("n")), "y = Softmax(u)", 1),
        (ops.ReduceSum(a, ..., axes=Axes("n"), keepdims=1), "y = ReduceSum(u, first)", [-2]),
        (ops.ReduceSum(a, ..., axes=TrailingAxes("n")), "y = ReduceSum(u, both)", -2),
        (-Part("n")(ops.Exp(a)), "e = Exp(u)  y = Neg(e)", "e"),
    ],
)
def test_typed_captures(pattern, body, want):
    assert captured(pattern, body) == {"a": "u", "n": want}


def test_a_failed_test_backtracks_and_leaves_no_trace():
    pattern = (ops.Exp(a) * b).where(lambda _, found: found["a"].name == "v")
    found = pattern.match(result_of("e = Exp(u)  f = Exp(v)  y = Mul(e, f)"))
    assert [node.outputs[0].name for node in found.nodes] == ["y", "f"]


def test_a_copy_is_only_passed_where_the_pattern_needs_it():
    y = result_of("i = Identity(u)  e = Exp(i)  j = Identity(e)  y = Neg(j)")
    found = (-ops.Exp(a)).match(y)
    assert (found["a"].name, [value.name for value in found.passed]) == ("i", ["y", "j", "e"])
    assert (-ops.Exp(a)).match(y, Reader(y.graph, copies=())) is None


def test_a_match_stays_within_its_graph():
    branch = "b () => (z) { z = Neg(e) }"
    y = result_of(f"e = Exp(u)  y = If<then_branch={branch}, else_branch={branch}>(w)")
    (z,) = y.producer().attributes["then_branch"].as_graph().outputs
    assert (-a).match(z) is not None
    assert (-ops.Exp(a)).match(z) is None


@pytest.mark.parametrize(("other", "want"), [("Abs(u)", True), ("Shape(e)", True), ("Abs(e)", False)])
def test_whether_a_match_is_self_contained(other, want):
    found = (-ops.Exp(a)).match(result_of(f"e = Exp(u)  other = {other}  y = Neg(e)"))
    assert found.is_self_contained("Shape") == want
