import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_model, gradients, normal, parse


@pytest.mark.parametrize("operator", ["InstanceNormalization", "GroupNormalization<num_groups=2>"])
def test_half_precision_keeps_the_scale_gradient_of_a_large_image(operator):
    x, seed = (normal(1, 2, 90000, seed=index).astype(np.float16) for index in range(2))
    # Nearly constant, so that the terms of the gradient cancel.
    seed = np.float16(0.5) + seed / np.float16(1000)
    signature = "(float16[1, 2, N] x, float16[2] scale, float16[2] bias) => (float16[1, 2, N] y)"
    model = compile_model(parse(f"g {signature} {{ y = {operator}(x, scale, bias) }}", opset=21))
    ones = np.ones(2, np.float16)
    found = gradients(model, {"x": x, "scale": ones, "bias": ones}, {"y": seed})["scale"]
    wide = x[0].astype(float)
    unit = (wide - wide.mean(-1, keepdims=True)) / wide.std(-1, keepdims=True)
    assert_allclose(found, (unit * seed[0]).sum(-1), rtol=0.02)
