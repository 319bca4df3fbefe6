"""Straight-through estimates, held to the gradients of the float operators that they stand for."""

import numpy as np
import onnx
import pytest
from support import compile_model, f32, gradients, manifest, normal, parse, run

from onnx_autodiff import AutodiffError, check, differentiate

MS = "com.microsoft."
# Every tensor fits its range: `s` and `z` quantize inputs, `ws` and `wz` weights, and `t` and `z` results.
SCALES = {"s": np.float32(0.03), "t": np.float32(0.2), "ws": np.float32(0.004)}
CONSTANTS = SCALES | {"z": np.uint8(128), "wz": np.uint8(120)}
IMAGE, MATRIX = (2, 2, 4, 4), (2, 4)


def model_of(body, x, opset=21, **constants):
    graph = f"g (float[{', '.join(['N', *map(str, x.shape[1:])])}] x) => (float[] y) {{ {body} }}"
    model = parse(graph, opset)
    for name, value in (CONSTANTS | constants).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    rank = run(model, {"x": x})["y"].ndim
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, [None] * rank))
    return model


def gradient(model, x, seed=None):
    seed = normal(*run(model, {"x": x})["y"].shape) if seed is None else seed
    return gradients(compile_model(model, wrt="x"), {"x": x}, {"y": seed})["x"]


def between(middle, scale="t"):
    return f"q = QuantizeLinear(x, s, z) {middle} y = DequantizeLinear(r, {scale}, z)"


def after_integers(product):
    return f"q, k, p = DynamicQuantizeLinear(x) r = {product} c = Cast<to=1>(r) m = Mul(k, ws) y = Mul(c, m)"


POOL = "kernel_shape=[2, 2]"
CONV = "pads=[1, 0, 1, 0], strides=[1, 2]"
CASES = [
    (MATRIX, (4, 3), "y = MatMul(x, f)", after_integers("MatMulInteger(q, w, p, wz)")),
    (IMAGE, (3, 2, 2, 2), f"y = Conv<{CONV}>(x, f)", after_integers(f"ConvInteger<{CONV}>(q, w, p, wz)")),
    (IMAGE, (4, 3), "y = MatMul(x, f)", between("r = QLinearMatMul(q, s, z, w, ws, wz, t, z)")),
    (IMAGE, (3, 2, 2, 2), "y = Conv(x, f)", between("r = QLinearConv(q, s, z, w, ws, wz, t, z)")),
    (MATRIX, (4, 3), "y = MatMul(x, f)", f"y = {MS}DynamicQuantizeMatMul(x, w, ws, wz)"),
    (
        MATRIX,
        (3, 4),
        "y = Gemm<transB=1, alpha=0.5>(x, f)",
        between(f'r = {MS}QGemm<transB=1, alpha=0.5>(q, s, z, w, ws, wz, "", t, z)'),
    ),
    (MATRIX, (4,), "y = Add(x, f)", between(f"r = {MS}QLinearAdd(q, s, z, w, ws, wz, t, z)")),
    (MATRIX, (), "y = Mul(x, x)", between(f"r = {MS}QLinearMul(q, s, z, q, s, z, t, z)")),
    (MATRIX, (), "y = Sigmoid(x)", between(f"r = {MS}QLinearSigmoid(q, s, z, t, z)")),
    (
        MATRIX,
        (),
        "y = LeakyRelu<alpha=0.2>(x)",
        between(f"r = {MS}QLinearLeakyRelu<alpha=0.2>(q, s, z, t, z)"),
    ),
    (
        IMAGE,
        (),
        "y = Softmax<axis=1>(x)",
        between(f"r = {MS}QLinearSoftmax<axis=1, opset=13>(q, s, z, t, z)"),
    ),
    (IMAGE, (), f"y = AveragePool<{POOL}>(x)", between(f"r = {MS}QLinearAveragePool<{POOL}>(q, s, z, t, z)")),
    (
        IMAGE,
        (),
        "a = Constant<value_ints=[1, 2]>() y = ReduceMean(x, a)",
        between(f"r = {MS}QLinearGlobalAveragePool<channels_last=1>(q, s, z, t, z)"),
    ),
    (
        MATRIX,
        (2, 3),
        "y = Concat<axis=1>(f, x)",
        between(f"r = {MS}QLinearConcat<axis=1>(t, z, w, ws, wz, q, s, z)"),
    ),
    (
        MATRIX,
        (4,),
        "c = Less(f, t) y = Where(c, x, f)",
        between(f"c = Less(f, t) r = {MS}QLinearWhere(c, q, s, z, w, ws, wz, t, z)"),
    ),
    (MATRIX, (), "y = Identity(x)", f"q = {MS}QuantizeLinear(x, s, z) y = {MS}DequantizeLinear(q, s, z)"),
    *(
        (IMAGE, (), moves.format(x="x", y="y"), between(moves.format(x="q", y="r"), "s"))
        for moves in (
            "a = Transpose({x}) b = Concat<axis=1>(a, a) {y} = Flatten(b)",
            "{y} = MaxPool<kernel_shape=[2, 2]>({x})",
            "a, {y} = Split<axis=2, num_outputs=2>({x})",
            "p = Constant<value=int64[8] {{0, 0, 1, 0, 0, 0, 0, 2}}>() {y} = Pad({x}, p)",
            'k = Constant<value_floats=[1.0, 1.0, 2.0, 2.0]>() {y} = Resize({x}, "", k)',
            "at = Constant<value_ints=[1, 1, 0]>() {y} = Gather<axis=1>({x}, at)",
            "c = Greater(t, s) {y} = If(c) <then_branch=a () => (b) {{ b = Identity({x}) }},"
            " else_branch=d () => (e) {{ e = Transpose<perm=[0, 1, 3, 2]>({x}) }}>",
        )
    ),
]


@pytest.mark.parametrize(("shape", "weight", "real", "quantized"), CASES, ids=[case[2] for case in CASES])
def test_the_estimate_is_the_float_gradient_where_nothing_is_rounded(shape, weight, real, quantized):
    rng = np.random.default_rng(0)
    x = (rng.permutation(np.prod(shape)).reshape(shape) * 2 - 61).astype(np.float32) * SCALES["s"]
    w = rng.integers(0, 256, weight).astype(np.uint8)
    weights = {"w": w, "f": (w - np.float32(120)) * SCALES["ws"]}
    found, wanted = (gradient(model_of(body, x, **weights), x) for body in (quantized, real))
    assert np.abs(wanted).max() > 0
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("UINT8", 0, 255),
        ("INT8", -128, 127),
        ("INT16", -32768, 32767),
        ("INT4", -8, 7),
        ("FLOAT8E4M3FN", -448, 448),
    ],
)
def test_no_gradient_passes_outside_the_range(dtype, low, high):
    x = f32(low - 1, low, 1.3, high, high + 1) * 2
    zero = np.zeros((), onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, dtype)))
    model = model_of("q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", x, s=np.float32(2), z=zero)
    assert gradient(model, x, np.ones(5, np.float32)).tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("layout", "scale", "wanted"),
    [
        ("axis=0", [1, -0.01], [[1, 1, 1], [0, 0, 1]]),
        ("block_size=2", [[1, 0.001], [0.001, -1]], [[1, 1, 0], [0, 0, 1]]),
    ],
)
def test_each_axis_or_block_has_its_own_range(layout, scale, wanted):
    x, scale = f32([2, 2, 2], [2, 2, -2]), np.float32(scale)
    body = f"q = QuantizeLinear<{layout}>(x, s, z) y = DequantizeLinear<{layout}>(q, s, z)"
    model = model_of(body, x, s=scale, z=np.zeros(scale.shape, np.uint8))
    np.testing.assert_allclose(gradient(model, x, np.ones_like(x)), wanted, rtol=1e-6)


def test_a_saturated_product_passes_no_gradient():
    """Quantizers drop a Relu, and let the range do its work."""
    x, weights = f32([1.5, -1.5]), {"w": np.uint8([[220, 120], [120, 220]]), "none": np.uint8(0)}
    body = """q = QuantizeLinear(x, s, z) r = QLinearMatMul(q, s, z, w, ws, wz, s, none)
        y = DequantizeLinear(r, s)"""
    np.testing.assert_allclose(gradient(model_of(body, x, **weights), x, f32([1, 1])), [[0.4, 0]], rtol=1e-5)


def test_a_trained_scale_gets_the_rounding_error_inside_the_range_and_the_bound_outside():
    x = f32(0.5, 300)
    model = model_of("q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", x, s=np.float32(0.4))
    found = gradients(compile_model(model, wrt="s"), {"x": x}, {"y": f32(1, 1)})["s"]
    assert found == pytest.approx((1 - 0.5 / 0.4) + 255)


def test_the_estimate_is_reported():
    with pytest.warns(UserWarning, match="straight-through estimate"):
        differentiate(model_of(between("r = Identity(q)", "s"), normal(2, 4)), wrt="x")


@pytest.mark.parametrize(("shape", "weight", "_", "quantized"), CASES, ids=[case[2] for case in CASES])
def test_the_check_compares_the_estimate_on_a_twin(shape, weight, _, quantized):
    w = np.random.default_rng(0).integers(0, 256, weight).astype(np.uint8)
    source = model_of(quantized, normal(*shape), w=w, f=(w - np.float32(120)) * SCALES["ws"])
    report = check(compile_model(source, wrt="x"))
    assert (report.status, report.compared) == ("passed", 1), report.reason


def test_a_frozen_weight_is_exact_and_stays_small():
    x, w = normal(2, 64), np.ones((64, 512), np.uint8)
    source = model_of("f = DequantizeLinear(w, ws, wz) y = MatMul(x, f)", x, w=w)
    compiled = compile_model(source, wrt="x")
    assert not manifest(compiled).get("estimated")
    assert compiled.ByteSize() < 1.2 * source.ByteSize()


@pytest.mark.parametrize("middle", ["r = Mul(q, q)", "r = BitwiseNot(q)"])
def test_quantized_integers_never_end_a_path_in_silence(middle):
    x = normal(2, 4)
    body = f"q = QuantizeLinear(x, s, z) {middle} d = DequantizeLinear(r, s, z) y = Add(d, x)"
    with pytest.raises(AutodiffError, match="quantized integers"):
        compile_model(model_of(body, x), wrt="x")


def test_indices_and_sizes_of_quantized_tensors_carry_no_gradient():
    x = f32([1, 3, 2])
    body = """q = QuantizeLinear(x, s, z) at = ArgMax<axis=1>(q) n = Size(q) m = Mul(at, n)
        k = Cast<to=1>(m) y = Mul(x, k)"""
    assert gradient(model_of(body, x), x, np.ones_like(x)).tolist() == [[3, 3, 3]]


def test_a_quantized_output_is_not_seeded():
    text = "g (float[2] x) => (uint8[2] q) <float s = {0.5}> { q = QuantizeLinear(x, s) }"
    with pytest.raises(AutodiffError, match="no float output"):
        compile_model(text)


def test_a_cast_that_feeds_a_quantized_operator_is_a_quantizer():
    x = f32(0.5, 1)
    source = model_of("k = Div(x, s) q = Cast<to=2>(k) r = Identity(q) y = DequantizeLinear(r, s)", x)
    assert manifest(compile_model(source, wrt="x"))["estimated"] == ["x"]
    np.testing.assert_allclose(gradient(source, x, f32(1, 2)), [1, 2], rtol=1e-6)


def test_scales_are_not_trained_by_default():
    x, w = normal(2, 4), np.ones((4, 3), np.uint8)
    body = between(f'r = {MS}QGemm(q, s, z, w, ws, wz, "", t, z)')
    source = model_of(body, x, w=w, ws=f32(0.01, 0.02, 0.03), wz=np.uint8([1, 2, 3]))
    assert list(manifest(compile_model(source))["gradients"]) == ["x"]


def test_a_bias_beside_a_scale_for_each_row_is_refused():
    text = """g (uint8[2, 3] a, uint8[3, 4] b, float[2, 1] sa, float sb, float[4] bias) => (float[2, 4] y)
        { y = com.microsoft.MatMulIntegerToFloat(a, b, sa, sb, "", "", bias) }"""
    with pytest.raises(AutodiffError, match="scales the bias too"):
        compile_model(text, wrt="bias")
