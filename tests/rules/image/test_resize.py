import numpy as np
import pytest
from support import compile_model, count, f32, gradients, normal, parse, run

from onnx_autodiff import AutodiffError, differentiate


def resizing(attributes, scales, dims):
    return parse(f"""g (float[{dims}] x) => (float[{",".join("?" * len(scales))}] y) {{
        scales = Constant<value_floats={[float(scale) for scale in scales]}>()
        y = Resize<{attributes}>(x, , scales)
    }}""")


def assert_transposes(source, x):
    """For a linear map, <g, y> equals <gradient, x>."""
    y = run(source, {"x": x})["y"]
    g = normal(*y.shape, seed=1)
    gradient = gradients(compile_model(source), {"x": x}, {"y": g})["x"]
    assert gradient.shape == x.shape
    np.testing.assert_allclose(np.sum(gradient * x, dtype=float), np.sum(g * y, dtype=float), rtol=1e-4)


@pytest.mark.parametrize("dims", ["1,200000", "a,b"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_long_axis_needs_no_dense_matrix(mode, dims):
    assert_transposes(resizing(f'mode="{mode}"', [1, 1.3], dims), normal(1, 200_000))


def test_a_size_on_which_onnx_and_onnxruntime_disagree():
    source = resizing('mode="linear"', [1, 0.7], "2,10")
    assert run(source, {"x": normal(2, 10)})["y"].shape == (2, 7)
    assert_transposes(source, normal(2, 10))


@pytest.mark.parametrize("shape", [(0, 1, 20, 3), (1, 1, 3, 3)])
def test_an_empty_output_gives_zeros(shape):
    assert_transposes(resizing('mode="linear"', [1, 1, 0.1, 2], "a,b,c,d"), normal(*shape))


def test_whole_nearest_upsampling_is_a_plain_sum():
    attributes = 'nearest_mode="floor", coordinate_transformation_mode="asymmetric"'
    compiled = compile_model(resizing(attributes, [1, 1, 2, 2], "a,b,c,d"))
    assert (count(compiled, "Resize"), count(compiled, "ReduceSum")) == (1, 2)


def test_scales_are_held_with_a_warning():
    source = parse("g (float[2] x, float[1] scales) => (float[?] y) { y = Resize(x, , scales) }")
    with pytest.warns(Warning, match="scales count as constants"):
        compiled = differentiate(source, wrt=["x", "scales"], allow_unused=True)
    found = gradients(compiled, {"x": f32(1, 2), "scales": f32(2)}, {"y": f32(1, 2, 3, 4)})
    assert (found["x"].tolist(), found["scales"].tolist()) == ([3, 7], [0])


def test_a_negative_axis_under_an_aspect_ratio_policy_is_refused():
    source = parse("""g (float[2,2] x) => (float[?,?] y) {
        sizes = Constant<value_ints=[4, 4]>()
        y = Resize<axes=[0, -1], keep_aspect_ratio_policy="not_larger">(x, , , sizes)
    }""")
    assert run(source, {"x": normal(2, 2)})["y"].shape == (4, 2)
    with pytest.raises(AutodiffError, match="count its axes from the front"):
        compile_model(source)


def test_a_cubic_crop_with_channels_last_is_refused():
    source = parse("""g (float[1,4,4,2] x) => (float[1,8,8,2] y) {
        roi = Constant<value_floats=[0.0, -0.5, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0]>()
        sizes = Constant<value_ints=[1, 8, 8, 2]>()
        y = Resize<mode="cubic", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, , sizes)
    }""")
    # The first three rows lie outside the image, so the standard makes them 0.
    assert run(source, {"x": normal(1, 4, 4, 2)})["y"][0, :3].any()
    with pytest.raises(AutodiffError, match="put the channels first"):
        compile_model(source)
