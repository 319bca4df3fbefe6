import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import compile_model, f32, gradients

# reduction: (data, updates that go to positions 0, 0 and 1, and the two gradients for the seed 6, 10)
CASES = {
    "none": ([1, 2], [3, 4, 5], [0, 0], [6, 6, 10]),
    "add": ([1, 2], [3, 4, 5], [6, 10], [6, 6, 10]),
    "mul": ([2, 0], [0, 3, 4], [0, 40], [36, 0, 0]),
    "max": ([1, 2], [1, 1, 0], [2, 10], [2, 2, 0]),
    "min": ([5, 2], [1, 1, 2], [0, 5], [3, 3, 5]),
}


@pytest.mark.parametrize(("operator", "shape"), [("ScatterElements", [3]), ("ScatterND", [3, 1])])
@pytest.mark.parametrize("reduction", CASES)
def test_duplicates_ties_and_zeros(operator, shape, reduction):
    data, updates, for_data, for_updates = CASES[reduction]
    model = compile_model(
        f"""g (float[2] x, int64{shape} i, float[3] u) => (float[2] y)
        {{ y = {operator}<reduction="{reduction}">(x, i, u) }}"""
    )
    feeds = {"x": f32(*data), "i": np.reshape([0, -2, 1], shape), "u": f32(*updates)}
    found = gradients(model, feeds, {"y": f32(6, 10)})
    assert_array_equal(found["x"], for_data)
    assert_array_equal(found["u"], for_updates)
