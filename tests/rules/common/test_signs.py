"""A root of a sum of products is a norm, whose gradient at 0 is 0."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import assert_gradients_match, compile_model, f32, gradients, normal, parse

CONSTANTS = """int64[1] last = {-1}, float two = {2}, float three = {3}, float third = {0.33333334},
    float half = {0.5}, float zero = {0}, float[3] weights = {0.5, 0, 2}, float[3, 1] bank = {1, 2, 3}"""
CENTRED = "m = ReduceMean(x, last)  d = Sub(x, m)"
NORMS = {
    "a deviation": f"{CENTRED}  s = Mul(d, d)  v = ReduceMean(s, last)  u = Mul(v, two)  y = Sqrt(u)",
    "from moments": "s = Mul(x, x)  a = ReduceMean(s, last)  m = ReduceMean(x, last)  b = Mul(m, m)"
    "  v = Sub(a, b)  y = Sqrt(v)",
    "with Pow": "s = Pow(x, two)  t = ReduceSum(s, last)  y = Pow(t, half)",
    "of order 3": "a = Abs(x)  s = Pow(a, three)  t = ReduceSum(s, last)  y = Pow(t, third)",
    "of a fed order": "a = Abs(x)  s = Pow(a, p)  t = ReduceSum(s, last)  r = Reciprocal(p)  y = Pow(t, r)",
    "with weights": "s = Mul(x, x)  w = Mul(s, weights)  t = ReduceSum(w, last)  y = Sqrt(t)",
    "through a filter bank": "s = Mul(x, x)  t = MatMul(s, bank)  y = Sqrt(t)",
    "as an Einsum": 't = Einsum<equation="ij,ij->i">(x, x)  r = Sqrt(t)  y = Unsqueeze(r, last)',
    "clipped": "s = ReduceSumSquare(x, last)  c = Clip(s, zero)  y = Sqrt(c)",
}


def source(body):
    return parse(f"g (float[N, 3] x, float p) => (float[N, 1] y) <{CONSTANTS}> {{ {body} }}")


@pytest.mark.parametrize("name", NORMS)
def test_a_row_of_zeros_gets_zeros_and_leaves_the_others_alone(name):
    model = compile_model(source(NORMS[name]), wrt="x")
    feeds = {"x": f32([0.5, -1, 2]), "p": np.array(2.5, "f")}
    seeded = assert_gradients_match(source(NORMS[name]), model, feeds)
    second = compile_model(model, wrt="x", of="x_grad")
    assert_gradients_match(model, second, seeded)
    want = gradients(model, feeds, {"y": f32([1])})["x"]
    found = gradients(model, feeds | {"x": f32([0, 0, 0], [0.5, -1, 2])}, {"y": f32([1], [1])})["x"]
    assert_allclose(found, [[0, 0, 0], *want], rtol=1e-6)


def test_distances_from_a_gram_matrix():
    """On the diagonal, the slopes of the three terms would add up to infinity minus infinity."""
    text = f"""g (float[N, 3] x) => (float[N, N] y) <{CONSTANTS}> {{
        n = ReduceSumSquare(x, last)  nt = Transpose(n)  gram = Gemm<transB=1, alpha=-2.0>(x, x)
        s = Sum(n, nt, gram)  y = Sqrt(s) }}"""
    x, seed = f32([0, 0, 0], [1, 2, 2], [1, 2, 2], [3, 0, 4]), normal(4, 4)
    differences = x[:, None] - x
    lengths = np.linalg.norm(differences, axis=2, keepdims=True)
    want = ((seed + seed.T)[..., None] * differences / np.where(lengths, lengths, 1)).sum(1)
    assert_allclose(gradients(compile_model(text, wrt="x"), {"x": x}, {"y": seed})["x"], want, atol=1e-5)


def test_a_root_after_a_zero_mask():
    text = "g (float[N] x, float[N] mask) => (float[N] y) { m = Mul(x, mask)  y = Sqrt(m) }"
    found = gradients(compile_model(text, wrt="x"), {"x": f32(9, 4), "mask": f32(0, 1)}, {"y": f32(1, 1)})
    assert_allclose(found["x"], [0, 0.25])
