"""Where onnxruntime puts windows that the standard puts elsewhere, or does not speak of."""

import numpy as np
import pytest
from support import compile_model, gradients, parse, run

ONE = "w = Constant<value=float[1, 1, 1] {1}>()"


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("node", ["Conv<{}>(x, w)", "AveragePool<kernel_shape=[1], {}>(x)"])
def test_same_padding_with_a_stride_beyond_the_kernel_skips_entries(node, auto_pad):
    body = node.format(f'strides=[6], auto_pad="{auto_pad}"')
    source = parse(f"g (float[1, 1, L] x) => (float[1, 1, M] y) {{ {ONE}  y = {body} }}", 19)
    model = compile_model(source, wrt="x")
    for length in range(7, 13):
        feeds = {"x": np.arange(length, dtype=np.float32).reshape(1, 1, -1)}
        maxima = run(source, feeds)["y"]
        found = gradients(model, feeds, {"y": np.ones_like(maxima)})["x"]
        assert np.flatnonzero(found).tolist() == maxima.ravel().tolist()
    assert maxima.flat[0] > 0


@pytest.mark.parametrize(
    ("attributes", "length", "opset", "want"),
    [
        ('kernel_shape=[2], dilations=[3], auto_pad="SAME_LOWER"', 4, 19, [0.5, 0, 1, 0.5]),
        ("kernel_shape=[4], strides=[2], count_include_pad=1", 3, 18, [1 / 4] * 3),
        ("kernel_shape=[4], strides=[2], count_include_pad=1", 3, 19, [1 / 3] * 3),
    ],
    ids=["dilation does not widen SAME padding", "an overhang counts", "an overhang no longer counts"],
)
def test_average_pool_follows_the_runtime(attributes, length, opset, want):
    text = f"g (float[1, 1, L] x) => (float[1, 1, M] y) {{ y = AveragePool<{attributes}>(x) }}"
    source, feeds = parse(text, opset), {"x": np.float32([[[1, 10, 100, 1000][:length]]])}
    y = run(source, feeds)["y"]
    found = gradients(compile_model(source), feeds, {"y": np.ones_like(y)})["x"]
    np.testing.assert_allclose(found.ravel(), want, rtol=1e-6)
    np.testing.assert_allclose(np.sum(found * feeds["x"]), y.sum(), rtol=1e-6)


def test_a_seed_fits_the_output_where_the_runtime_departs_from_the_declared_size():
    node = 'AveragePool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)'
    source = parse(f"g (float[1, 1, 3] x) => (float[1, 1, 3] y) {{ y = {node} }}", 19)
    feeds = {"x": np.ones((1, 1, 3), np.float32)}
    seed = run(source, feeds)["y"]
    assert seed.shape == (1, 1, 2)
    assert gradients(compile_model(source), feeds, {"y": seed})["x"].ravel().tolist() == [0.5, 1, 0.5]
