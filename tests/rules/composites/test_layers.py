import numpy as np
import pytest
from support import assert_gradients_match, compile_model, count, gradients, nodes, normal, parse

CONSTANTS = """int64[1] last = {-1}, float two = {2}, float three = {3}, float one = {1}, float half = {0.5},
    float zero = {0}, float small = {0.01}, float root = {1.4142135},
    float cubic = {0.044715}, float k = {0.7978846}"""
STANDARDISE = """m = ReduceMean(x, last)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean(p, last)
    e = Add(v, small)  s = Sqrt(e)  unit = Div(d, s)"""
LAYER_NORM = f"{STANDARDISE}  t = Mul(w, unit)  [end] y = Add(t, w)"
ERF = "u = Div(x, root)  e = Erf(u)  gate = Add(e, one)"
PATTERNS = [
    LAYER_NORM,
    f"{ERF}  t = Mul(x, gate)  [end] y = Mul(t, half)",
    f"{ERF}  t = Mul(half, gate)  [end] y = Mul(x, t)",
    "c = Pow(x, three)  a = Mul(c, cubic)  b = Add(x, a)  z = Mul(b, k)  e = Tanh(z)  gate = Add(one, e)"
    "  t = Mul(x, half)  [end] y = Mul(t, gate)",
    "p = Pow(x, two)  v = ReduceMean(p, last)  e = Add(v, small)  s = Sqrt(e)  r = Reciprocal(s)"
    "  unit = Mul(x, r)  [end] y = Mul(w, unit)",
    "gate = Sigmoid(x)  [end] y = Mul(gate, x)",
    "n = Neg(x)  e = Exp(n)  d = Add(one, e)  [end] y = Div(one, d)",
    "n = Neg(x)  e = Exp(n)  d = Add(e, one)  [end] y = Reciprocal(d)",
]
FEEDS = {"x": normal(2, 4), "w": normal(4)}


def model(body):
    return parse(f"g (float[N, 4] x, float[4] w) => (float[N, 4] y) <{CONSTANTS}> {{ {body} }}")


@pytest.mark.parametrize("body", PATTERNS)
def test_a_pattern_is_differentiated_as_one_operator(body):
    compiled = compile_model(model(body), wrt=["x", "w"], allow_unused=True)
    served = {node.name.split("/grad/")[0] for node in nodes(compiled) if "/grad/" in node.name}
    assert served - {"w"} == {"end"}
    assert_gradients_match(model(body), compiled, FEEDS)


@pytest.mark.parametrize(
    "body",
    [
        LAYER_NORM.replace("Pow(d, two)", "Pow(x, two)"),
        f"{ERF.replace('root', 'two')}  t = Mul(x, gate)  y = Mul(t, half)",
        f"{STANDARDISE}  y = Mul(unit, d)",
    ],
)
def test_a_near_miss_or_a_second_reader_is_still_right(body):
    assert_gradients_match(model(body), compile_model(model(body), wrt="x"), FEEDS)


@pytest.mark.parametrize(
    "keywords", [{"wrt": ["x", "d"]}, {"wrt": "x", "stop_gradient": "v"}, {"wrt": ["x", "small"]}]
)
def test_a_pattern_is_not_skipped_where_something_inside_is_selected(keywords):
    assert count(compile_model(model(LAYER_NORM), **keywords), "LayerNormalization") == 0


@pytest.mark.parametrize("weights", ["Softmax(q)", "Where(bad, zero, raw)"])
def test_attention_is_differentiated_as_one_operator(weights):
    source = parse(
        f"""g (float[N, 3, 4] q, float[N, 4, 2] v) => (float[N, 3, 2] y) <float zero = {{0}}>
        {{ raw = Softmax<axis=2>(q)  bad = IsNaN(raw)  p = {weights}  [end] y = MatMul(p, v) }}"""
    )
    compiled = compile_model(source)
    assert {node.name.split("/grad/")[0] for node in nodes(compiled) if "/grad/" in node.name} == {"end"}
    assert_gradients_match(source, compiled, {"q": normal(2, 3, 4), "v": normal(2, 4, 2)})


def test_a_fully_masked_row_gives_zeros():
    compiled = compile_model(model("p = Softmax(x)  bad = IsNaN(p)  y = Where(bad, zero, p)"), wrt="x")
    x = np.stack([normal(4), np.full(4, -np.inf, np.float32)])
    found = gradients(compiled, FEEDS | {"x": x}, {"y": normal(2, 4)})["x"]
    assert found[0].all()
    assert not found[1].any()


def test_a_norm_over_an_axis_that_may_be_empty():
    source = parse(f"g (float[N, T] x) => (float[N, T] unit) <{CONSTANTS}> {{ {STANDARDISE} }}")
    compiled = compile_model(source, wrt="x")
    assert_gradients_match(source, compiled, {"x": normal(2, 5)})
    assert gradients(compiled, {"x": normal(3, 0)}, {"unit": normal(3, 0)})["x"].shape == (3, 0)
