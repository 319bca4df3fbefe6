import numpy as np
import pytest
from releases import needs_recent
from support import assert_gradients_match, compile_model, count, gradients, normal, parse, run

# name: (attributes, the image's shape after the batch, the weight's shape, an operator that tells the form)
FORMS = {
    "runs": ("group=2", (4, 4, 4), (2, 2, 3, 3), "MatMul"),
    "runs, a few taps at a time": ("group=2", (4, 6, 6), (2, 2, 4, 5), "Concat"),
    "pointwise": ("strides=[2, 2]", (3, 4, 4), (2, 3, 1, 1), "Gemm"),
    "pointwise on a large image": ("group=1", (2, 4, 4), (2, 2, 1, 1), "MatMul"),
    "columns": ("pads=[1, 1, 1, 1]", (8, 3, 3), (2, 8, 3, 3), "MatMul"),
    "bands": ("group=2, strides=[2, 2]", (2, 6, 6), (2, 1, 3, 3), "MatMul"),
    "dots": ("group=2", (2, 3, 24), (2, 1, 3, 3), "MatMul"),
}


def convolution(attributes, image, weight, dtype="float"):
    inputs = f"{dtype}[N, {str(list(image))[1:]} x, {dtype}{list(weight)} w"
    return parse(f"g ({inputs}) => ({dtype}[N, M, H, W] y) {{ y = Conv<{attributes}>(x, w) }}")


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_chosen_and_takes_an_empty_batch(form):
    attributes, image, weight, operator = FORMS[form]
    source = convolution(attributes, image, weight)
    model = compile_model(source, wrt="w")
    assert count(model, operator) > count(source, operator)
    assert_gradients_match(source, model, {"x": normal(2, *image), "w": normal(*weight)})

    needs_recent("an empty batch")
    feeds = {"x": normal(0, *image), "w": normal(*weight)}
    found = gradients(model, feeds, run(source, feeds))
    np.testing.assert_array_equal(found["w"], np.zeros(weight, np.float32), strict=True)


def test_the_gradient_is_a_kernel_only_where_its_shape_is_static():
    for batch, convolutions in ("2", 2), ("N", 1):
        ports = f"(float[{batch}, 3, 5, 5] x, float[2, 3, 3, 3] w) => (float[{batch}, 2, 3, 3] y)"
        assert count(compile_model(f"g {ports} {{ y = Conv(x, w) }}", wrt="w"), "Conv") == convolutions


def test_huge_columns_are_gathered_tap_by_tap():
    model = compile_model(convolution("group=1", (64, 1024, 1024), (2, 64, 3, 3)), wrt="w")
    assert count(model, "MatMul") == 9


def test_half_precision():
    attributes, image, weight, _ = FORMS["columns"]
    model = compile_model(convolution(attributes, image, weight, "float16"), wrt=["x", "w"])
    feeds = {"x": np.ones((1, *image), np.float16), "w": np.ones(weight, np.float16)}
    found = gradients(model, feeds, {"y": np.ones((1, 2, 3, 3), np.float16)})
    overlaps = np.float16([[4, 6, 4], [6, 9, 6], [4, 6, 4]])
    np.testing.assert_array_equal(found["w"][0, 0], overlaps, strict=True)
    np.testing.assert_array_equal(found["x"][0, 0], 2 * overlaps, strict=True)


@pytest.mark.parametrize(
    "node",
    [
        "Conv<strides=[2]>(image, w)",
        "ConvTranspose<strides=[2]>(image, w)",
        "AveragePool<kernel_shape=[2], pads=[1, 0]>(image)",
        "MaxPool<kernel_shape=[2]>(image)",
        "GlobalAveragePool(image)",
    ],
)
def test_an_image_of_unknown_rank(node):
    source = parse(
        f"""g (float[12] x, int64[R] shape, float[2, 2, 3] w) => (float[N, C, L] y) {{
            image = Reshape(x, shape)  y = {node} }}"""
    )
    feeds = {"x": normal(12), "shape": np.array([1, 2, 6]), "w": normal(2, 2, 3)}
    model = compile_model(source, wrt=["x", "w"], allow_unused=True)
    assert_gradients_match(source, model, feeds, step=0.004)


def test_a_cropped_result_and_a_second_derivative_load():
    """Both bring a Pad to the kernel of the Conv that gives the weights' gradient."""
    source = parse(
        """g (float[2, 2, 9] x, float[2, 2, 3] w) => (float[2, 2, 2] y)
           <int64[1] start = {0}, int64[1] end = {2}> {
           c = Conv<strides=[4], pads=[2, 1]>(x, w)  y = Slice(c, start, end, end) }"""
    )
    once = compile_model(source, wrt=["x", "w"])
    feeds = assert_gradients_match(source, once, {"x": normal(2, 2, 9), "w": normal(2, 2, 3)})
    assert_gradients_match(once, compile_model(once, wrt="y_grad", of=["x_grad", "w_grad"]), feeds)


def test_a_long_kernel_on_a_long_signal():
    source = parse("g (float[N, 1, 9000] x, float[1, 1, 128] w) => (float[N, 1, L] y) { y = Conv(x, w) }")
    x, seed = normal(1, 1, 9000), normal(1, 1, 8873)
    found = gradients(compile_model(source, wrt="w"), {"x": x, "w": normal(1, 1, 128)}, {"y": seed})
    np.testing.assert_allclose(found["w"].ravel(), np.correlate(x.ravel(), seed.ravel()), atol=1e-3)
