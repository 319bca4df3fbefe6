import numpy as np
import pytest
from support import compile_model, count, gradients, normal


@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("bias", ["32", "1, 1, 32", "2, 32"])
def test_a_bias_gradient_is_a_product_with_the_same_values(bias, rows):
    text = f"g (float[N, 2, 32] x, float[{bias}] b) => (float[N, 2, 32] y) {{ y = Add(x, b) }}"
    tuned, plain = (compile_model(text, wrt="b", tune=target) for target in ("cpu", "gpu"))
    assert (count(tuned, "ReduceSum"), count(plain, "ReduceSum")) == (0, 1)
    feeds = {"x": normal(rows, 2, 32), "b": normal(*map(int, bias.split(",")))}
    got, want = (gradients(model, feeds, {"y": feeds["x"]})["b"] for model in (tuned, plain))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize("rows", [0, 3, 256, 300_000])
def test_a_narrow_bias_gradient_is_summed_in_blocks_without_a_product(rows):
    tuned = compile_model("g (float[N, 2] x, float[2] b) => (float[N, 2] y) { y = Add(x, b) }", wrt="b")
    assert not count(tuned, "MatMul")
    seed = np.full((rows, 2), 0.1, np.float32)
    found = gradients(tuned, {"x": seed, "b": normal(2)}, {"y": seed})["b"]
    np.testing.assert_allclose(found, [0.1 * rows] * 2, rtol=3e-5)
