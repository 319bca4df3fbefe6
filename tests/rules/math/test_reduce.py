import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal
from sampling import Sample
from support import assert_gradients_match, compile_model, f32, gradients


@pytest.mark.parametrize(
    ("operator", "x", "want"),
    [
        ("ReduceL1", [0, -2], [0, -1]),
        ("ReduceL2", [0, 0], [0, 0]),
        ("ReduceProd", [2, 0, 3], [0, 6, 0]),
        ("ReduceProd", [0, 0, 3], [0, 0, 0]),
        ("ReduceMax", [-inf, -inf], [0.5, 0.5]),
        ("ReduceLogSumExp", [500, 500, -inf], [0.5, 0.5, 0]),
        ("ReduceLogSumExp", [-1e30, -1e30], [0.5, 0.5]),
        ("ReduceLogSumExp", [-inf, -inf], [0, 0]),
    ],
)
def test_singular_points(operator, x, want):
    model = compile_model(f"g (float[N] x) => (float[1] y) {{ y = {operator}(x) }}")
    assert_allclose(gradients(model, {"x": f32(*x)}, {"y": f32(1)})["x"], want, atol=1e-6)


@pytest.mark.parametrize(
    ("ties", "want"), [("split", [[0, 2], [2, 2]]), ("all", [[0, 6], [6, 6]]), ("first", [[0, 6], [0, 0]])]
)
def test_ties_over_several_axes(ties, want):
    model = compile_model(
        "g (float[2, 2] x, int64[K] axes) => (float y) { y = ReduceMax<keepdims=0>(x, axes) }", ties=ties
    )
    feeds = {"x": f32([0, 1], [1, 1]), "axes": np.array([1, 0])}
    assert_array_equal(gradients(model, feeds, {"y": np.array(6, np.float32)})["x"], want)


def test_a_half_precision_mean_of_more_entries_than_it_can_count():
    model = compile_model("g (float16[N] x) => (float16[1] y) { y = ReduceMean(x) }")
    found = gradients(model, {"x": np.ones(2**17, np.float16)}, {"y": np.array([2**10], np.float16)})
    assert_array_equal(found["x"], 2**-7)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)])
@pytest.mark.parametrize("operator", ["ReduceMean", "ReduceProd", "ReduceL2"])
def test_empty_tensors(operator, shape, dynamic):
    sample = Sample(f"y = {operator}<keepdims=0>(x, axes)", x=shape, axes=[1])
    source = sample.model(dynamic)
    assert_gradients_match(source, compile_model(source), sample.values, directions=1)
