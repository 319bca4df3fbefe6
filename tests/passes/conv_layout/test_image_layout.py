"""Each rewritten model is compared with the one that `tune="gpu"` gives, which keeps the plain rules."""

import numpy as np
import onnx
import pytest
from releases import needs_recent
from support import compile_model, count, manifest, normal, parse, run

from onnx_autodiff import check

NORM = dict.fromkeys(("scale", "bias", "mean", "variance"), (32,))
BLOCK = "c = Conv<pads=[1,1,1,1]>(x, w) t = Tanh(c) d = Conv<pads=[1,1,1,1]>(t, v) y = Add(d, t)"
BLOCK_WEIGHTS = {"w": (32, 16, 3, 3), "v": (32, 32, 3, 3)}


def network(body, image, weights, batch="n", opset=18):
    model = parse(f"g (float[{batch}, {str(list(image))[1:-1]}] x) => (float[?,?,?,?] y) {{ {body} }}", opset)
    for seed, (name, shape) in enumerate(weights.items()):
        values = normal(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))
        values = values**2 + 0.5 if name == "variance" else values
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def convolutions(model):
    """Those that always run. Beside Winograd's products, a branch holds one for inputs with ties."""
    return sum(node.op_type == "Conv" for node in model.graph.node)


def assert_same(optimised, plain, feeds):
    outputs = run(plain, feeds)
    got = run(optimised, feeds)
    for name, want in outputs.items():
        assert got[name].shape == want.shape, name
        np.testing.assert_allclose(got[name], want, atol=5e-5 * np.abs(want).max(initial=1), err_msg=name)


def compared(source, x, wrt=("x",), **keywords):
    """The optimised model, once it has given the same outputs and gradients as the plain one."""
    wrt = [*wrt, *(w.name for w in source.graph.initializer if w.name not in ("mean", "variance"))]
    optimised, plain = (compile_model(source, wrt=wrt, tune=tune, **keywords) for tune in ("cpu", "gpu"))
    assert count(plain, "Conv") >= count(source, "Conv")
    assert_same(optimised, plain, {"x": x, "y_grad": normal(*run(source, {"x": x})["y"].shape, seed=9)})
    return optimised


@pytest.mark.parametrize(
    ("attributes", "image", "kernel"),
    [
        ("pads=[1,1,1,1]", (16, 8, 12), (32, 16, 3, 3)),
        ("pads=[0,1,1,0]", (16, 10, 8), (32, 16, 3, 3)),
        ('auto_pad="SAME_LOWER"', (96, 2, 4), (96, 96, 3, 3)),
        ("pads=[1,1,1,1]", (128, 1, 1), (128, 128, 3, 3)),
        ("pads=[3,3,3,3], strides=[2,2]", (3, 17, 16), (96, 3, 7, 7)),
        ('auto_pad="SAME_UPPER", strides=[2,3], dilations=[1,1]', (16, 13, 14), (32, 16, 3, 2)),
        ("dilations=[2,3], strides=[2,2], pads=[1,0,2,4]", (16, 13, 14), (32, 16, 2, 3)),
        ("group=1", (32, 9, 8), (32, 32, 1, 1)),
        ("strides=[2,2]", (32, 15, 16), (32, 32, 1, 1)),
        ("pads=[1,0,0,2]", (32, 9, 8), (32, 32, 1, 1)),
        ("group=64, pads=[1,1,1,1]", (64, 12, 11), (64, 1, 3, 3)),
        ("group=64, pads=[0,1,1,1], strides=[2,2]", (64, 24, 23), (64, 1, 3, 3)),
        ("group=64, strides=[1,3], dilations=[2,2]", (64, 20, 31), (64, 1, 3, 5)),
    ],
)
def test_a_convolution_becomes_products(attributes, image, kernel):
    source = network(f"y = Conv<{attributes}>(x, w, b)", image, {"w": kernel, "b": kernel[:1]})
    optimised = compared(source, normal(3, *image))
    assert (
        convolutions(optimised)
        == count(optimised, "ConvTranspose")
        == count(optimised, "ScatterElements")
        == 0
    )


def test_a_wide_kernel_stays_a_conv_among_the_products():
    body = "c = Conv<pads=[2,1,2,3]>(x, w, b) t = Tanh(c) y = Conv<pads=[1,1,1,1]>(t, v)"
    weights = {"w": (32, 16, 5, 5), "b": (32,), "v": (32, 32, 3, 3)}
    optimised = compared(network(body, (16, 8, 9), weights), normal(2, 16, 8, 9))
    copied = {node.output[0]: node.input[0] for node in optimised.graph.node if node.op_type == "CastLike"}
    assert [copied[node.input[1]] for node in optimised.graph.node if node.op_type == "Conv"] == ["w"]


@pytest.mark.parametrize(("declared", "batch"), [("n", 0), ("n", 1), (1, 1), (2, 2)])
def test_images_stay_matrices_through_an_inverted_block(declared, batch):
    if batch == 0:
        needs_recent("an empty batch")
    body = """c = Conv<pads=[1,1,1,1]>(x, w) low = Constant<value_float=-1.0>() e = Clip(c, low)
              d = Conv<group=32, pads=[1,1,1,1]>(e, u) s = Sigmoid(d) m = Mul(d, s)
              p = Conv(m, v) y = Add(p, x)"""
    weights = {"w": (32, 16, 3, 3), "u": (32, 1, 3, 3), "v": (16, 32, 1, 1)}
    optimised = compared(network(body, (16, 16, 16), weights, declared), normal(batch, 16, 16, 16))
    assert convolutions(optimised) == 0


@pytest.mark.parametrize(
    "pool",
    [
        "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]",
        "kernel_shape=[2,3], strides=[3,2]",
        'kernel_shape=[1,3], auto_pad="SAME_UPPER"',
    ],
)
def test_max_pool_gives_a_tie_to_the_first_entry(pool):
    source = network(f"c = Conv(x, w) y = MaxPool<{pool}>(c)", (32, 9, 10), {"w": (32, 32, 1, 1)})
    source.graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(np.eye(32, dtype="f")[..., None, None], "w")
    )
    assert count(compared(source, normal(2, 32, 9, 10).round()), "MaxPool") == 0


@pytest.mark.parametrize("mode", ["frozen", "train"])
@pytest.mark.parametrize("last", ["Conv<pads=[1,1,1,1]>(n, v)", "Conv<pads=[1,1,1,1], group=32>(n, u)"])
def test_batch_norm_works_on_either_layout(mode, last):
    body = f"c = Conv(x, w) t = Tanh(c) n = BatchNormalization(t, scale, bias, mean, variance) y = {last}"
    weights = {"w": (32, 16, 1, 1)} | ({"u": (32, 1, 3, 3)} if "u)" in last else {"v": (32, 32, 3, 3)})
    optimised = compared(network(body, (16, 16, 16), weights | NORM), normal(2, 16, 16, 16), batch_norm=mode)
    assert convolutions(optimised) == count(optimised, "BatchNormalization") == 0


@pytest.mark.parametrize("conv", ["Conv(x, w)", "Conv(x, w, b)"])
def test_a_frozen_norm_moves_into_the_kernel(conv):
    body = f"c = {conv} y = BatchNormalization<epsilon=0.1>(c, scale, bias, mean, variance)"
    weights = {"w": (32, 1, 1, 1)} | NORM | ({"b": (32,)} if "b)" in conv else {})
    source, x = network(body, (1, 16, 16), weights), normal(2, 1, 16, 16)
    assert count(compared(source, x, wrt=["mean", "variance"]), "BatchNormalization") == 0
    assert count(compared(source, x, wrt=["c"]), "BatchNormalization") == 1


@pytest.mark.parametrize(
    "keywords", [{"wrt": ["c", "t", "d"]}, {"wrt": [], "stop_gradient": "d", "allow_unused": True}]
)
def test_selected_tensors_keep_their_whole_gradient(keywords):
    compared(network(BLOCK, (16, 8, 8), BLOCK_WEIGHTS), normal(2, 16, 8, 8), **keywords)


def test_a_where_still_discards_what_is_infinite():
    body = """c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) q = Div(c, r) zero = Constant<value_float=0.0>()
              positive = Greater(r, zero) t = Where(positive, q, zero) y = Add(t, r)"""
    source = network(body, (16, 8, 8), {"w": (32, 16, 3, 3)})
    optimised = compile_model(source)
    assert convolutions(optimised) == 0
    assert np.isfinite(
        run(optimised, {"x": normal(1, 16, 8, 8), "y_grad": normal(1, 32, 8, 8)})["w_grad"]
    ).all()


def test_other_readers_get_the_image_back():
    body = BLOCK.replace("y = Add(d, t)", "p = GlobalAveragePool(t) m = Mul(d, p) y = Concat<axis=1>(m, c)")
    compared(network(body, (16, 8, 8), BLOCK_WEIGHTS), normal(2, 16, 8, 8))


@pytest.mark.parametrize(
    ("image", "keywords"),
    [((16, 2, 2), {}), ((16, "h", "w"), {}), ((16, 8, 8), {"wrt": "x"}), ((16, 8, 8), {"save": "t"})],
)
def test_small_unsized_frozen_and_saved_layers_stay(image, keywords):
    source = network(BLOCK, (16, 8, 8), BLOCK_WEIGHTS)
    for dim, size in zip(source.graph.input[0].type.tensor_type.shape.dim[1:], image, strict=True):
        setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
    assert any(
        node.op_type == "Conv" and "t" in node.input for node in compile_model(source, **keywords).graph.node
    )


def test_the_result_passes_the_check_and_compiles_again():
    body = BLOCK.replace("y = Add(d, t)", "y = BatchNormalization(d, scale, bias, mean, variance)")
    source = network(body, (16, 8, 8), BLOCK_WEIGHTS | NORM)
    once = [compile_model(source, tune=tune, batch_norm="train") for tune in ("cpu", "gpu")]
    assert check(once[0]).status == "passed"
    optimised, plain = (compile_model(model, wrt=["x", "v"], of="w_grad", tune="gpu") for model in once)
    feeds = {"x": normal(2, 16, 8, 8), "y_grad": normal(2, 32, 8, 8)}
    assert_same(optimised, plain, feeds | {manifest(plain)["seeds"]["w_grad"]: normal(32, 16, 3, 3)})
