import pytest
from support import assert_gradients_match, compile_model, normal, parse, served_nodes

CONSTANTS = """float two = {2}, float three = {3}, float one = {1}, float half = {0.5},
    float root = {1.4142135}, float cubic = {0.044715}, float k = {0.7978846}"""
ERF = "u = Div(x, root)  e = Erf(u)  gate = Add(e, one)"
FORMULAS = [
    f"{ERF}  t = Mul(x, gate)  [end] y = Mul(t, half)",
    f"{ERF}  t = Mul(half, gate)  [end] y = Mul(x, t)",
    f"{ERF}  copy = Identity(x)  t = Div(copy, two)  [end] y = Mul(t, gate)",
    "c = Pow(x, three)  a = Mul(c, cubic)  b = Add(x, a)  z = Mul(b, k)  e = Tanh(z)  gate = Add(one, e)"
    "  t = Mul(x, half)  [end] y = Mul(t, gate)",
    "gate = Sigmoid(x)  [end] y = Mul(gate, x)",
    "n = Neg(x)  e = Exp(n)  d = Add(one, e)  [end] y = Div(one, d)",
    "n = Neg(x)  e = Exp(n)  d = Add(e, one)  [end] y = Reciprocal(d)",
]
NEAR_MISSES = [
    f"{ERF.replace('root', 'two')}  t = Mul(x, gate)  [end] y = Mul(t, half)",
    "n = Neg(x)  gate = Sigmoid(n)  [end] y = Mul(gate, x)",
    "n = Neg(x)  e = Exp(n)  d = Add(one, e)  [end] y = Div(two, d)",
]


@pytest.mark.parametrize("body", FORMULAS + NEAR_MISSES)
def test_only_the_formula_is_differentiated_as_one_operator(body):
    source = parse(f"g (float[N, 4] x) => (float[N, 4] y) <{CONSTANTS}> {{ {body} }}")
    compiled = compile_model(source, wrt="x")
    assert (served_nodes(compiled) - {"x"} == {"end"}) == (body in FORMULAS)
    assert_gradients_match(source, compiled, {"x": normal(2, 4)})
