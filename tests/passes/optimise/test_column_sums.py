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
    np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
