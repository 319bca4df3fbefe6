import numpy as np
import pytest
from releases import needs_recent
from support import compile_model, gradients, parse, run

# name: (body, x, the gradient of the sum of y)
EXACT = {
    "the first of a tie wins": ("y = MaxPool<kernel_shape=[2], strides=[2]>(x)", [1, 1, 2, 2], [1, 0, 1, 0]),
    "overlapping windows add up": ("y = MaxPool<kernel_shape=[2]>(x)", [0, 5, 1], [0, 2, 0]),
    "a window of minus infinity": ("y = MaxPool<kernel_shape=[2]>(x)", [-np.inf, -np.inf], [1, 0]),
    "a window that steps over every entry": (
        "y = MaxPool<kernel_shape=[2], dilations=[3], pads=[1, 1]>(x)",
        [1, 2],
        [0, 0],
    ),
    "the first of a global tie wins": ("y = GlobalMaxPool(x)", [0, 3, 3], [0, 1, 0]),
    "a norm of zero": ("y = LpPool<kernel_shape=[2], strides=[2]>(x)", [0, 0, 3, -4], [0, 0, 0.6, -0.8]),
    "a 1-norm with a zero": ("y = LpPool<kernel_shape=[3], p=1>(x)", [0, 2, -1], [0, 1, -1]),
    "the root of a norm of zero": ("n = GlobalLpPool<p=3>(x)  y = Sqrt(n)", [0, 0], [0, 0]),
    "a winner that is unpooled twice": (
        "p, at = MaxPool<kernel_shape=[2]>(x)  y = MaxUnpool<kernel_shape=[2]>(p, at)",
        [0, 5, 1],
        [0, 1, 0],
    ),
    "a window larger than the image": ("y = MaxPool<kernel_shape=[3], strides=[2]>(x)", [1, 2], [0, 1]),
}


def gradient_of_sum(body, x, dtype="float"):
    source = parse(f"g ({dtype}{list(x.shape)} x) => ({dtype}[N, C, L] y) {{ {body} }}")
    seed = np.ones_like(run(source, {"x": x})["y"])
    return gradients(compile_model(source), {"x": x}, {"y": seed})["x"]


@pytest.mark.parametrize("name", EXACT)
def test_exact_values(name):
    if name == "a window of minus infinity":
        needs_recent(name)
    body, x, want = EXACT[name]
    np.testing.assert_allclose(gradient_of_sum(body, np.float32([[x]])), [[want]], rtol=1e-6)


@pytest.mark.parametrize(
    ("operator", "dtype", "want"),
    [
        ("MaxPool", "float16", [1, 2, 0]),
        ("MaxPool", "double", [1, 2, 0]),
        ("AveragePool", "float16", [1.5, 1, 0.5]),
    ],
)
def test_other_precisions(operator, dtype, want):
    found = gradient_of_sum(
        f"y = {operator}<kernel_shape=[2], pads=[1, 0]>(x)", np.array([[[0, 5, 1]]], dtype), dtype
    )
    np.testing.assert_array_equal(found, np.array([[want]], dtype), strict=True)


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool", "LpPool"])
def test_an_empty_batch(operator):
    found = gradient_of_sum(f"y = {operator}<kernel_shape=[2]>(x)", np.zeros((0, 2, 3), np.float32))
    assert found.shape == (0, 2, 3)


def test_lrn_of_an_empty_image():
    source = parse("g (float[2, 4, H, 2] x) => (float[2, 4, H, 2] y) { y = LRN<size=3>(x) }")
    x = np.zeros((2, 4, 0, 2), np.float32)
    assert gradients(compile_model(source), {"x": x}, {"y": x})["x"].shape == x.shape
