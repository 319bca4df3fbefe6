"""Exact gradients of the operators that copy entries: Gather, Slice, Pad and their kin."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sampling import Fixed, Sample
from support import assert_gradients_match, compile_model, count, f32, gradients, run


def none(*shape):
    return np.zeros(shape, np.int64)


EMPTY = [
    Sample("y = Gather(x, i)", x=(2, 3), i=none(2, 0)),
    Sample("y = Gather<axis=1>(x, i)", x=(0, 3), i=[1, 1]),
    Sample("y = GatherElements<axis=1>(x, i)", x=(2, 3), i=none(2, 0)),
    Sample("y = GatherND(x, i)", x=(2, 3), i=none(0, 1)),
    Sample("y = Compress<axis=0>(x, c)", x=(2, 3), c=[False, False]),
    Sample("y = Concat<axis=1>(a, b)", a=(2, 0), b=(2, 3)),
    Sample("y = Slice(x, s, e)", x=(3, 2), s=[7], e=[1]),
    Sample("y = Slice(x, s, e, a, k)", x=(3, 2), s=[0], e=[2], a=Fixed([0], always=True), k=[-2]),
    Sample("y = Pad(x, p, v)", x=(0, 3), p=[1, 0, 1, 1], v=()),
    Sample("y = Tile(x, r)", x=(2, 3), r=[0, 2]),
    Sample('y = ScatterND<reduction="mul">(x, i, u)', x=(2, 3), i=none(0, 1), u=(0, 3)),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("sample", EMPTY, ids=str)
def test_empty_tensors(sample, dynamic):
    source = sample.model(dynamic)
    assert_gradients_match(source, compile_model(source, wrt=sample.wrt), sample.values, directions=1)


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_repeated_rows_add_up_in_every_precision(name, dtype):
    model = compile_model(f"g ({name}[3, 1] x, int64[4] i) => ({name}[4, 1] y) {{ y = Gather(x, i) }}")
    feeds = {"x": np.ones((3, 1), dtype), "i": np.array([-1, 0, 2, 2])}
    found = gradients(model, feeds, {"y": np.ones((4, 1), dtype)})["x"]
    assert (found.dtype, found.ravel().tolist()) == (dtype, [1, 0, 3])


def test_rows_that_may_repeat_never_go_through_scatter_nd():
    model = compile_model("g (float[100, 8] x, int64[N, 1] i) => (float[N, 8] y) { y = GatherND(x, i) }")
    assert (count(model, "ScatterND"), count(model, "ScatterElements")) == (0, 1)


@pytest.mark.parametrize(
    "sample",
    [
        Sample("y = Gather(x, i)", x=(3, 2), i=-1),
        Sample("y = Gather(x, i)", x=(2, 8), i=[0, 1, 1]),
        Sample("y = Slice(x, s, e)", x=(4, 2), s=[1], e=[-1]),
        Sample("y = Slice(x, s, e, a, k)", x=(4,), s=[-1], e=[-9], a=[0], k=[-1]),
    ],
    ids=str,
)
def test_simple_gathers_need_no_scatter(sample):
    assert count(compile_model(sample.model(dynamic=False), wrt="x"), "ScatterElements") == 0


def test_an_infinite_gradient_stays_in_its_row_of_a_short_table():
    model = compile_model("g (float[2, 2] x, int64[2] i) => (float[2, 2] y) { r = Gather(x, i) y = Sqrt(r) }")
    feeds = {"x": f32([0, 0], [4, 4]), "i": np.array([1, 0])}
    found = gradients(model, feeds, {"y": np.ones((2, 2), np.float32)})
    assert_array_equal(found["x"], [[np.inf, np.inf], [0.25, 0.25]])


def test_the_first_of_equal_entries_gets_the_gradient_of_unique():
    model = compile_model("g (float[4] x) => (float[N] y) { y = Unique(x) }")
    assert_array_equal(gradients(model, {"x": f32(3, 1, 3, 1)}, {"y": f32(10, 30)})["x"], [30, 10, 0, 0])


def test_squeeze_with_an_empty_list_follows_onnxruntime():
    model = compile_model("g (float[1, 2] x, int64[0] axes) => (float[N] y) { y = Squeeze(x, axes) }")
    results = run(model, {"x": f32([1, 2]), "axes": none(0), "y_grad": f32(3, 4)})
    assert results["x_grad"].tolist() == [[3, 4]]
