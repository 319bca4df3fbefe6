import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import assert_gradients_match, compile_model, f32, gradients, normal, parse

PAIR = "g (float[N] a, float[N] b) => (float[N] y) <float one = {{1}}> {{ {} }}"
ANGLES = [
    "q = Div(a, b)  y = Atan(q)",
    "r = Reciprocal(b)  q = Mul(r, a)  y = Atan(q)",
    "m = Neg(one)  r = Pow(b, m)  q = Mul(a, r)  y = Atan(q)",
    "u = Cast<to=11>(a)  v = Cast<to=11>(b)  q = Div(u, v)  c = Cast<to=1>(q)  y = Atan(c)",
    "k = Constant<value_float=-2.0>()  u = Add(b, b)  q = Div(a, u)  m = Mul(k, q)  n = Neg(m)  y = Atan(n)",
]
# body: (a, the gradient of the sum of y)
FAR_OUT = {
    "e = Exp(a)  s = Add(e, one)  y = Log(s)": ([-200, 0, 200], [0, 0.5, 1]),
    "p = Sigmoid(a)  y = Log(p)": ([-200, 0, 200], [1, 0.5, 0]),
    "p = Softmax(a)  y = Log(p)": ([-200, 0, 0], [1, -0.5, -0.5]),
}
NORMALISING = ["l = Log(a)  y = Softmax(l)", "l = Log(a)  s = Add(b, l)  y = Softmax(s)"]


@pytest.mark.parametrize("body", [*ANGLES, *FAR_OUT, *NORMALISING])
def test_first_and_second_derivatives(body):
    source = parse(PAIR.format(body))
    first = compile_model(source, wrt=["a", "b"], allow_unused=True)
    feeds = assert_gradients_match(source, first, {"a": f32(0.5, 1, 2), "b": f32(-1, 2, 0.7)})
    assert_gradients_match(first, compile_model(first, wrt=["a", "y_grad"], of="a_grad"), feeds)


@pytest.mark.parametrize("body", ANGLES)
def test_an_angle_on_the_axes(body):
    feeds = {"a": f32(2, -4, 0, 0), "b": f32(0, 0, 2, 0)}
    found = gradients(compile_model(PAIR.format(body)), feeds, {"y": f32(1, 1, 1, 1)})
    assert_allclose([found["a"], found["b"]], [[0, 0, 0.5, 0], [-0.5, 0.25, 0, 0]])


@pytest.mark.parametrize("body", FAR_OUT)
def test_a_logarithm_of_what_overflows_or_underflows(body):
    a, want = FAR_OUT[body]
    model = compile_model(PAIR.format(body), wrt="a")
    assert_allclose(gradients(model, {"a": f32(*a), "b": f32(*a)}, {"y": f32(1, 1, 1)})["a"], want, atol=1e-6)


@pytest.mark.parametrize("body", NORMALISING)
def test_softmax_of_the_logarithm_of_zero(body):
    a, b, seed = f32(0, 1, 3), normal(3) * ("Add" in body), normal(3, seed=1)
    total = a @ np.exp(b)
    want = (seed - seed @ (a * np.exp(b)) / total) * np.exp(b) / total
    model = compile_model(PAIR.format(body), wrt="a")
    assert_allclose(gradients(model, {"a": a, "b": b}, {"y": seed})["a"], want, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_gelu_with_tanh_far_out(dtype):
    model = compile_model(
        parse(f'g ({dtype}[2] x) => ({dtype}[2] y) {{ y = Gelu<approximate="tanh">(x) }}', 20)
    )
    x = np.array([-1e30, 1e30], "f4") if dtype == "float" else np.array([-6e4, 6e4], "f2")
    assert_allclose(gradients(model, {"x": x}, {"y": np.ones_like(x)})["x"], [0, 1])
