import numpy as np
import pytest
from support import assert_gradients_match, compile_model, count, f32, gradients, nodes, normal, parse, run

ZERO = "zero = Constant<value_float=0.0>()"


def test_contributions_and_a_seed_meet_in_one_sum():
    text = "g (float[3] x) => (float[3] x, float[3] y) { a = Sin(x)  b = Exp(x)  y = Mul(a, b) }"
    model = compile_model(text)
    assert [(len(node.input), node.name) for node in nodes(model) if node.op_type == "Sum"] == [
        (3, "x/GradSum")
    ]
    assert_gradients_match(parse(text), model, {"x": normal(3)})


@pytest.mark.parametrize("rows", [(3, 3), (1, 3), (3, 1), (0, 1)])
def test_either_unknown_size_may_broadcast(rows):
    text = "g (float[N, 2] a, float[K, 2] b) => (float[M, 2] y) { y = Mul(a, b) }"
    assert_gradients_match(
        parse(text), compile_model(text), {"a": normal(rows[0], 2), "b": normal(rows[1], 2)}
    )


# name: (body, x, the gradient of the sum of y)
GUARDED = {
    "a logarithm": ("ok = Greater(x, zero)  r = Log(x)  s = Sin(r)  y = Where(ok, s, x)", [-1, 0], [1, 1]),
    "a quotient that reads x twice": (
        "bad = Equal(x, zero)  s = Sin(x)  q = Div(s, x)  y = Where(bad, zero, q)",
        [0, np.pi],
        [0, -1 / np.pi],
    ),
    "a missing target": (
        "t = Constant<value_floats=[1.0, nan]>()  d = Sub(x, t)  e = Mul(d, d)"
        "  n = IsNaN(t)  y = Where(n, zero, e)",
        [3, 3],
        [4, 0],
    ),
    "a branch that two selections share": (
        "ok = Greater(x, zero)  bad = LessOrEqual(x, zero)  r = Sqrt(x)"
        "  a = Where(ok, r, zero)  b = Where(bad, zero, r)  y = Add(a, b)",
        [-1, 0, 4],
        [0, 0, 0.5],
    ),
    "a branch that is broadcast": (
        "z = Constant<value=float[2, 1] {0, 1}>()  ok = Greater(x, z)  r = Sqrt(x)  w = Where(ok, r, zero)"
        "  a = Constant<value_ints=[0]>()  y = ReduceSum<keepdims=0>(w, a)",
        [0, 0.25, 4],
        [0, 1, 0.5],
    ),
    "an infinite gradient from after a Where": (
        "ok = Greater(x, zero)  w = Where(ok, x, zero)  y = Sqrt(w)",
        [-1, 4],
        [0, 0.25],
    ),
    "an infinite gradient from after a Relu": ("r = Relu(x)  y = Sqrt(r)", [-1, 4], [0, 0.25]),
    "a softmax of nothing": ("ok = Greater(x, zero)  p = Softmax(x)  y = Where(ok, p, zero)", [-np.inf], [0]),
    "an overflow": ("ok = Less(x, zero)  e = Exp(x)  y = Where(ok, e, x)", [-200, 200], [0, 1]),
}  # fmt: skip


@pytest.mark.parametrize("name", GUARDED)
def test_what_is_not_selected_contributes_exactly_zero(name):
    body, x, want = GUARDED[name]
    model = compile_model(f"g (float[N] x) => (float[N] y) {{ {ZERO}  {body} }}", wrt="x")
    found = gradients(model, {"x": f32(*x)}, {"y": np.ones(len(x), np.float32)})
    np.testing.assert_allclose(found["x"], want, atol=1e-6)


def test_the_guard_holds_to_second_order():
    body = f"{ZERO}  ok = Greater(x, zero)  r = Sqrt(x)  y = Where(ok, r, x)"
    first = compile_model(f"g (float[3] x) => (float[3] y) {{ {body} }}")
    second = compile_model(first, wrt="x", of="x_grad")
    ones = np.ones(3, np.float32)
    results = run(second, {"x": f32(-1, 0, 4), "y_grad": ones, "x_grad_grad": ones})
    np.testing.assert_allclose(results["x_grad_1"], [0, 0, -1 / 32])


@pytest.mark.parametrize(
    "body", ["r = Relu(x)  y = Exp(r)", "h = Div(x, two)  m = Where(c, h, two)  y = Softmax(m)"]
)
def test_no_selection_is_paid_for_where_nothing_can_be_infinite(body):
    text = f"g (float[3] x, bool[3] c) => (float[3] y) <float two = {{2}}> {{ {body} }}"
    assert count(compile_model(text), "Where") == count(parse(text), "Where")
