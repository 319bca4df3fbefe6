import pytest
from support import assert_gradients_match, compile_model, count, gradients, normal, parse, served_nodes

CONSTANTS = "int64[1] last = {-1}, float two = {2}, float small = {0.01}"
STANDARDISE = """m = ReduceMean(x, last)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean(p, last)
    e = Add(v, small)  s = Sqrt(e)  unit = Div(d, s)"""
LAYER_NORM = f"{STANDARDISE}  t = Mul(w, unit)  [end] y = Add(t, w)"
PATTERNS = [
    LAYER_NORM,
    "p = Pow(x, two)  v = ReduceMean(p, last)  e = Add(v, small)  s = Sqrt(e)  r = Reciprocal(s)"
    "  unit = Mul(x, r)  [end] y = Mul(w, unit)",
]
FEEDS = {"x": normal(2, 4), "w": normal(4)}


def model(body):
    return parse(f"g (float[N, 4] x, float[4] w) => (float[N, 4] y) <{CONSTANTS}> {{ {body} }}")


@pytest.mark.parametrize("body", PATTERNS)
def test_a_pattern_is_differentiated_as_one_operator(body):
    compiled = compile_model(model(body), wrt=["x", "w"], allow_unused=True)
    assert served_nodes(compiled) - {"w"} == {"end"}
    assert_gradients_match(model(body), compiled, FEEDS)


@pytest.mark.parametrize(
    "body",
    [
        LAYER_NORM.replace("Pow(d, two)", "Pow(x, two)"),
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


def test_a_norm_over_an_axis_that_may_be_empty():
    source = parse(f"g (float[N, T] x) => (float[N, T] unit) <{CONSTANTS}> {{ {STANDARDISE} }}")
    compiled = compile_model(source, wrt="x")
    assert_gradients_match(source, compiled, {"x": normal(2, 5)})
    assert gradients(compiled, {"x": normal(3, 0)}, {"unit": normal(3, 0)})["x"].shape == (3, 0)
