import pytest
from support import LOCAL, parse

from onnx_autodiff.compiler.analysis.replicas import differing_values
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.base.infer_shapes import annotate


def differing(body, functions="", marked=None):
    """Which of the results `a` and `b` may differ, where `x`, `xs`, `n` and `flag` are data."""
    text = f"""g (float[2] x, float[T, 2] xs, int64 n, bool flag) => (float[2] a, float[2] b)
    <float[2] w = {{1, 2}}, int64 three = {{3}}, bool yes = {{1}}> {{ {body} }} {functions}"""
    proto = parse(text)
    if marked is not None:
        proto.graph.node[marked].metadata_props.add(key="autodiff.side_effect", value="true")
    context = Context(load_model(proto).model, Options())
    annotate(context)
    found = differing_values(context.model, context.model.graph.inputs)
    return "".join(value.name for value in context.model.graph.outputs if value in found)


def branch(condition, then="w", otherwise="w"):
    return f"""a, b = If({condition}) <
        then_branch = t () => (float[2] p, float[2] q) {{ p = Neg({then})  q = Neg(w) }},
        else_branch = e () => (float[2] r, float[2] s) {{ r = Abs({otherwise})  s = Abs(w) }}>"""


def loop(arguments, p="Neg(u)", q="Neg(v)", goes_on="Identity(c)"):
    return f"""a, b = Loop({arguments}) <body = l (int64 i, bool c, float[2] u, float[2] v)
        => (bool d, float[2] p, float[2] q) {{ d = {goes_on}  p = {p}  q = {q} }}>"""


def scan(rows):
    return f"""a, b = Scan(w, w, {rows}) <num_scan_inputs = 1, body = s (float[2] u, float[2] v, float[2] row)
        => (float[2] p, float[2] q) {{ p = Add(u, row)  q = Neg(v) }}>"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Add(x, w)  b = Neg(w)", "a"),
        ("a = RandomNormalLike(w)  b = Dropout(w)", "a"),
        ('a = Neg(w)  b = Dropout(w, "", yes)', "b"),
        (branch("yes"), ""),
        (branch("flag"), "ab"),
        (branch("yes", otherwise="x"), "a"),
        (loop("three, yes, w, w"), ""),
        (loop("n, yes, w, w"), "ab"),
        (loop("three, flag, w, w"), "ab"),
        (loop("three, yes, w, w", goes_on="Identity(flag)"), "ab"),
        (loop("three, yes, w, w", q="RandomNormalLike(v)"), "b"),
        # With no iteration, the result is the starting value.
        (loop("three, yes, x, w", p="Neg(w)"), "a"),
        # The data reaches `u` in the second iteration, and so `b` in the third.
        (loop("three, yes, w, w", p="Add(u, x)", q="Neg(u)"), "ab"),
        (scan("xs"), "ab"),
        ("axis = Constant<value_ints = [0]>()  one = Unsqueeze(x, axis)" + scan("one"), "a"),
    ],
)
def test_what_may_differ(body, expected):
    assert differing(body) == expected


def test_each_call_is_judged_by_its_own_arguments():
    function = f"{LOCAL} F (u, v) => (p, q) {{ p = Neg(u)  q = Neg(v) }}"
    assert differing("a, b = local.F(x, w)", function) == "a"
    assert differing("c, a = local.F(x, w)  d, b = local.F(w, x)", function) == "b"


def test_a_side_effect_may_give_anything():
    assert differing("a = Neg(w)  b = Abs(w)", marked=1) == "b"
