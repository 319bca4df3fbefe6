"""The rewrites for the CPU keep exact zeros, ties and long sums, and grow no faster than the image."""

import tracemalloc

import numpy as np
import onnx
import pytest
from support import compile_model, count, gradients, normal, parse, run

CONV = "c = Conv<pads=[1,1,1,1]>(x, w)"
POOL = "MaxPool<kernel_shape=[3,3], strides=[2,2]>(c)"


def layers(body, image, **weights):
    model = parse(f"g (float[N, {', '.join(map(str, image))}] x) => (float[?,?,?,?] y) {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def framed(background):
    x = np.full((2, 16, 16, 16), background, np.float32)
    x[1, :, 6:9, 6:9] = normal(16, 3, 3)
    return x


IMAGES = {
    "zeros": framed(0),
    "grey": framed(0.7),
    "diagonals": normal(2, 16, 31)[:, :, np.add.outer(range(16), range(16))],
    "a texture": np.tile(normal(2, 16, 5, 5), (1, 1, 4, 4))[:, :, :16, :16],
}


@pytest.mark.parametrize("kink", ["Relu(c)", POOL, "GlobalMaxPool(c)"])
def test_kinks_after_winograd_decide_as_after_a_plain_sum(kink):
    source = layers(f"{CONV} y = {kink}", (16, 16, 16), w=normal(32, 16, 3, 3))
    optimised, plain = (compile_model(source, wrt=["x", "w"], tune=tune) for tune in ("cpu", "gpu"))
    assert count(optimised, "If") == 1
    for name, x in IMAGES.items():
        seeds = {"y": normal(*run(source, {"x": x})["y"].shape)}
        found, wanted = (gradients(model, {"x": x}, seeds)["x"] for model in (optimised, plain))
        assert error(found, wanted) < 1e-4, name


def test_an_identity_kernel_keeps_its_zeros():
    w = np.zeros((32, 32, 3, 3), np.float32)
    w[:, :, 1, 1] = np.eye(32)
    x = np.maximum(normal(2, 32, 16, 16), 0)
    model = compile_model(layers(f"{CONV} y = Relu(c)", x.shape[1:], w=w), wrt=["x", "w"])
    np.testing.assert_allclose(gradients(model, {"x": x}, {"y": np.ones_like(x)})["x"], x > 0, atol=1e-4)


def test_an_image_without_repeats_takes_winograd():
    model = compile_model(layers(f"{CONV} y = Relu(c)", (16, 16, 16), w=normal(32, 16, 3, 3)))
    (condition,) = next(node.input for node in model.graph.node if node.op_type == "If")
    model.graph.output.add(name=condition)
    feeds = {"x": normal(1, 16, 16, 16).repeat(2, 0), "y_grad": normal(2, 32, 16, 16)}
    assert not run(model, feeds)[condition]


@pytest.mark.parametrize(
    ("last", "image", "tune"),
    [
        ("y = MaxPool<kernel_shape=[1,1]>(n)", (127, 509), "cpu"),
        ("y = Identity(n)", (256, 256), "cpu"),
        ("y = Identity(n)", (256, 256), "gpu"),
        ("y = Identity(n)", ("H", "W"), "cpu"),
    ],
    ids=["channels last", "channels first", "plain", "dynamic"],
)
def test_batch_statistics_of_many_pixels_with_a_large_mean(last, image, tune):
    ones, identity = np.ones(16, np.float32), np.eye(16, dtype=np.float32)[..., None, None]
    body = f"c = Conv(x, w) n = BatchNormalization(c, scale, bias, mean, variance) {last}"
    source = layers(body, (16, *image), w=identity, scale=ones, bias=0 * ones, mean=0 * ones, variance=ones)
    x = 300 + normal(2, 16, *(size if isinstance(size, int) else 256 for size in image))
    found = run(compile_model(source, batch_norm="train", tune=tune), {"x": x, "y_grad": x * 0 + 0.1})
    wide = x.astype(float)
    wanted = (wide - wide.mean((0, 2, 3), keepdims=True)) / wide.std((0, 2, 3), keepdims=True)
    assert error(found["y"], wanted) < 2e-3
    np.testing.assert_allclose(found["bias_grad"], 0.1 * x[:, 0].size, rtol=5e-5)


def test_the_gradient_through_batch_statistics_sums_to_zero():
    """Else the layer before multiplies what is left by the mean of its input."""
    ones = np.ones(4, np.float32)
    body = "y = BatchNormalization(x, scale, bias, mean, variance)"
    source = layers(body, (4, 32, 32), scale=ones, bias=0 * ones, mean=0 * ones, variance=ones)
    noise = normal(4, 4, 32, 32)
    found = gradients(compile_model(source, wrt="x", batch_norm="train"), {"x": 3000 + noise}, {"y": noise})
    np.testing.assert_allclose(found["x"].sum((0, 2, 3), dtype=float), 0, atol=5e-3)


@pytest.mark.parametrize(("rows", "columns"), [("N", 16), ("500009", 2)])
def test_a_bias_gradient_over_many_rows(rows, columns):
    shape = f"float[{rows}, {columns}]"
    model = compile_model(f"g ({shape} x, float[{columns}] b) => ({shape} y) {{ y = Add(x, b) }}", wrt="b")
    x = np.full((500009, columns), 0.1, np.float32)
    np.testing.assert_allclose(gradients(model, {"x": x, "b": x[0]}, {"y": x})["b"], 50000.9, rtol=1e-4)


def test_a_frozen_norm_in_half_precision_with_a_large_mean():
    model = compile_model(
        """g (float16[N, 1, 64] x, float16[1] s, float16[1] b, float16[1] m, float16[1] v)
           => (float16[N, 1, 64] y) { y = BatchNormalization(x, s, b, m, v) }""",
        wrt="s",
    )
    x, one = (200 + normal(16, 1, 64)).astype("f2"), np.ones(1, "f2")
    found = gradients(model, {"x": x, "s": one, "b": one, "m": 200 * one, "v": one}, {"y": np.ones_like(x)})
    np.testing.assert_allclose(found["s"], (x.astype(float) - 200).sum(), rtol=2e-3)


@pytest.mark.parametrize(("is_tall", "length"), [(False, 2000), (True, 200000)])
def test_a_long_image_compiles_in_little_memory_to_a_small_file(is_tall, length):
    image, kernel = ((length, 1), (3, 1)) if is_tall else ((1, length), (1, 3))
    body = f"c = Conv(x, w) y = MaxPool<kernel_shape={list(kernel)}>(c)"
    source = layers(body, (16, *image), w=normal(32, 16, *kernel))
    tracemalloc.start()
    try:
        model = compile_model(source, wrt=["x", "w"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**25
    assert model.ByteSize() < 2**19
