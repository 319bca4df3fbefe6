"""Fixed tables, folded numbers and preprocessing, against the learned weights that resemble them."""

import tracemalloc

import numpy as np
import onnx
import pytest
from support import compile_model, manifest, normal, parse

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.passes.normalise.normal_form import gather_weights
from onnx_autodiff.passes.weights.trainable import Verdict, judge_weights


def fourier(size, window=1):
    angles = 2 * np.pi * np.outer(np.arange(size // 2 + 1), np.arange(size)) / size
    return np.concatenate([np.cos(angles), -np.sin(angles)]) * window


def hann(size):
    return np.hanning(size + 1)[:-1]


def mel(filters, bins):
    edges = np.expm1(np.linspace(0, 2, filters + 2)) / np.expm1(2) * (bins - 1)
    return np.stack([np.interp(np.arange(bins), edges[i : i + 3], [0, 1, 0]) for i in range(filters)])


def mesh(steps):
    return np.stack(np.meshgrid(steps, steps), -1)


ANGLES = np.arange(12)[:, None] * 1e4 ** -(np.arange(4) / 4)
POSITIONS = np.concatenate([np.cos(ANGLES), np.sin(ANGLES)], 1)[:, ::-1]
LOW_PASS = np.sinc((np.arange(65) - 32) / 2) * np.blackman(65)
DCT = np.cos(np.pi / 20 * np.outer(np.arange(20) + 0.5, np.arange(13))) * [0.5**0.5, *[1] * 12]
ANCHORS = np.concatenate([mesh(np.arange(n) + 0.5).reshape(-1, 2) for n in (4, 2)]).T[None]
MEAN, STD = np.reshape([0.485, 0.456, 0.406], (3, 1, 1)), np.reshape([0.229, 0.224, 0.225], (3, 1, 1))

FIRST = "f = Conv(x, c)  y = Conv(f, w)"
PRODUCT = "f = MatMul(x, c)  y = Conv(f, w)"
SOFTMAX = "h = Conv(x, w)  p = Softmax(h)  t = Transpose(p)  y = {}(t, c)"
BEFORE = "f = {}(x, c)  y = Conv(f, w)"
AFTER = "h = Conv(x, w)  r = Relu(h)  y = {}(r, c)"
BIAS = "h = Conv(x, w)  y = Add(h, c)"


def model_of(body, dtype=np.float32, **weights):
    model = parse(f"g (float[N] x) => (float[N] y) {{ {body} }}")
    for name, values in ({"w": normal(4, 3, 1, 1)} | weights).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values).astype(dtype), name))
    return model


def verdicts(model):
    loaded = load_model(model).model
    gather_weights(loaded)
    return {value.name: verdict for value, verdict in judge_weights(loaded).items()}


def left_out(model):
    return {name: x.reason for name, x in verdicts(model).items() if not x.trained}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("body", "values", "why"),
    [
        (FIRST, fourier(8)[:, None], "Fourier"),
        (FIRST, fourier(256, np.pad(hann(200), 28))[:, None], "Fourier"),
        (FIRST, fourier(16, hann(16))[9:, None, :, None], "Fourier"),
        (FIRST, fourier(16).reshape(2, 9, 16).swapaxes(0, 1).reshape(18, 1, 16), "Fourier"),
        (FIRST, np.linalg.pinv(fourier(32)).T[:, None] * hann(32), "Fourier"),
        (PRODUCT, fourier(32, hann(32)).T, "Fourier"),
        (PRODUCT, DCT, "Fourier"),
        (PRODUCT, mel(8, 33).T, "mel"),
        (FIRST, mel(40, 129)[..., None], "mel"),
        (FIRST, LOW_PASS[None, None], "filters"),
        (FIRST, np.tile(np.outer([1, 2, 1], [1, 2, 1]) / 16, (3, 1, 1, 1)), "filters"),
        (AFTER.format("Mul"), hann(16), "window"),
        (BEFORE.format("Mul"), np.hamming(25), "window"),
        (SOFTMAX.format("Conv"), np.arange(16).reshape(1, 16, 1, 1), "bin"),
        (SOFTMAX.format("MatMul"), np.linspace(-10, 10, 51), "bin"),
        (SOFTMAX.format("Mul"), np.geomspace(1, 80, 12), "bin"),
        (AFTER.format("Sub"), ANCHORS, "anchors"),
        (AFTER.format("Mul"), [[8] * 16 + [16] * 4], "anchors"),
        (AFTER.format("Mul"), np.tile([[[10.2, 13.7]], [[16.1, 30.3]]], (1, 16, 1)), "anchors"),
        (AFTER.format("MatMul"), mesh(np.linspace(-1, 1, 6)).reshape(-1, 2), "grid"),
        (BIAS, POSITIONS, "position"),
        (BIAS, [3], "formula"),
        (AFTER.format("Div"), [6], "formula"),
        (AFTER.format("Mul"), [(2 / np.pi) ** 0.5], "formula"),
        (BEFORE.format("Sub"), MEAN, "mean"),
        (BEFORE.format("Div"), STD, "deviation"),
        (BEFORE.format("Mul"), 1 / (255 * STD), "deviation"),
    ],
)
def test_what_a_formula_gave_is_left_out(body, values, why, dtype):
    found = left_out(model_of(body, dtype, c=values))
    assert list(found) == ["c"]
    assert why in found["c"]


@pytest.mark.parametrize(
    ("body", "values"),
    [
        (FIRST, normal(18, 1, 64)),
        (FIRST, np.zeros((18, 1, 64))),
        (FIRST, np.ones((4, 1, 64))),
        (FIRST, fourier(64)[:, None] + 0.02 * normal(66, 1, 64)),
        (PRODUCT, np.eye(8)),
        (PRODUCT, np.arange(48).reshape(6, 8) / 10),
        (PRODUCT, np.sin(np.arange(48)).reshape(6, 8)),
        (PRODUCT, np.abs(normal(6, 17))),
        (SOFTMAX.format("Conv"), normal(1, 16, 1, 1)),
        (BIAS, normal(12, 8) * 0.02),
        (BIAS, np.arange(16)),
        (BIAS, [0] * 8 + [1] * 8),
        (AFTER.format("Mul"), np.full((16, 1, 1), 0.1)),
        (AFTER.format("Mul"), -np.tile(np.arange(1, 9), (4, 1))),
        (AFTER.format("Mul"), [1]),
        (AFTER.format("Mul"), [1.3841065]),
        (AFTER.format("Sub"), MEAN),
        (BEFORE.format("Mul"), 1 + 0.1 * normal(3, 1, 1)),
        (BEFORE.format("Mul"), np.ones((3, 1, 1))),
        (BEFORE.format("Add"), normal(3, 1, 1)),
        (BEFORE.format("Add"), normal(1, 12, 3)),
        ("d = Sub(x, c)  s = Mul(d, d)  e = Exp(s)  y = Conv(e, w)", normal(1, 6)),
    ],
)
def test_a_weight_that_resembles_one_is_trained(body, values):
    assert left_out(model_of(body, c=values)) == {}


def test_a_round_bias_of_a_single_output_is_trained():
    assert left_out(model_of(BIAS, w=normal(1, 3, 1, 1), c=[0.5])) == {}


def test_a_formula_of_named_scalars_is_fitted():
    text = (
        "g (float[N] x) => (float[N] y) <float[1] a = {2}, float[1] c = {3}> { p = Mul(x, a)  y = Add(p, c) }"
    )
    assert left_out(parse(text)) == {}


def test_a_position_table_with_a_weights_name_is_trained_in_doubt():
    body = 'h = Conv(x, w)  y = Add(h, "positions.weight")'
    found = verdicts(model_of(body, **{"positions.weight": POSITIONS}))
    assert found == {
        "w": Verdict(True),
        "positions.weight": Verdict(True, "it looks like a rotary or position table"),
    }


def test_an_edge_filter_is_trained_in_doubt():
    sobel = np.outer([1, 2, 1], [1, 0, -1])
    found = verdicts(model_of(FIRST, c=np.stack([sobel, sobel.T])[:, None]))
    assert found == {"w": Verdict(True), "c": Verdict(True, "it looks like a hand-made filter")}


def test_a_front_end_is_fixed_up_to_the_first_learned_scale():
    body = """f = Conv(x, basis, zeros)  l = Log(f)  d = Sub(l, m)  r = Sqrt(v)  n = Div(d, r)  s = Mul(n, c)
        y = Conv(s, w)"""
    rows = {name: 1 + np.abs(normal(10, 1, seed=seed)) for seed, name in enumerate("mvc")}
    found = left_out(model_of(body, basis=fourier(8)[:, None], zeros=np.zeros(10), **rows))
    assert list(found) == ["basis", "zeros", "m", "v"]


def test_paddles_scales_are_trained_and_its_constants_are_not():
    body = """"block_0.w_0" = Constant<value = float[1] {1}>()  a = Mul(x, "block_0.w_0")
        shift = Constant<value = float[1] {0.58607715}>()  b = Add(a, shift)
        three = Constant<value = float[1] {3}>()  y = Add(b, three)"""
    compiled = compile_model(f"g (float[N] x) => (float[N] y) {{ {body} }}")
    assert list(manifest(compiled)["gradients"]) == ["block_0.w_0", "shift"]


def test_a_fixed_table_in_a_constant_node_can_be_named():
    body = "p = Softmax(x)  bins = Constant<value = float[4] {0, 1, 2, 3}>()  y = MatMul(p, bins)"
    text = f"g (float[N, 4] x) => (float[N] y) {{ {body} }}"
    assert list(manifest(compile_model(text))["gradients"]) == ["x"]
    assert list(manifest(compile_model(text, wrt="bins"))["gradients"]) == ["bins"]


@pytest.mark.parametrize(("activation", "trained"), [("Identity", []), ("Relu", ["pca"])])
def test_what_prepares_the_features_of_a_linear_model_is_left_out(activation, trained):
    model = parse(f"""g (float[N, 2] x) => (float[N, 1] y) <float[2, 2] pca = {{0.6, 0.8, -0.8, 0.6}}> {{
        p = MatMul(x, pca)  a = {activation}(p)
        [fit] y = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0]>(a) }}""")
    once = compile_model(model)
    assert list(manifest(once)["gradients"]) == [*trained, "fit.coefficients"]
    assert list(manifest(compile_model(once))["gradients"]) == [*trained, "fit.coefficients"]


def test_a_converted_network_is_trained_without_its_pca():
    body = "p = MatMul(x, transform_matrix)  h = MatMul(p, coefficient)  a = Add(h, intercepts)  y = Relu(a)"
    model = model_of(body, transform_matrix=normal(3, 2), coefficient=normal(2, 4), intercepts=normal(1, 4))
    model.producer_name = "skl2onnx"
    assert [name for name, x in verdicts(model).items() if x.trained] == ["coefficient", "intercepts"]


def test_large_external_tables_are_judged_from_a_sample(tmp_path):
    model = model_of(FIRST, c=fourier(2048)[:, None], w=normal(1100, 1000))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    tracemalloc.start()
    found = left_out(tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(found) == ["c"]
    assert peak < 2**21
