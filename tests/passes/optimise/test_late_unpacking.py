import numpy as np
import onnx
import pytest
from support import compile_model, count, gradients, normal, parse, run

from onnx_autodiff.rules.quantized import packed
from onnx_autodiff.runtime.engine.ort import onnxruntime

SIZE = 256
CODES = np.random.default_rng(0).integers(0, 256, (SIZE, SIZE), np.uint8)
PRODUCTS = {
    "packed": "{y} = com.microsoft.MatMulNBits<K=256, N=256, block_size=32>({x}, {y}_packed, steps)",
    "pair": "{y}_real = DequantizeLinear({y}_codes, scale, zero)  {y} = MatMul({x}, {y}_real)",
    "nibbles": "{y}_real = DequantizeLinear({y}_nibbles, scale)  {y} = MatMul({x}, {y}_real)",
    "dynamic": "{y} = com.microsoft.DynamicQuantizeMatMul({x}, {y}_codes, scale, zero)",
}


def model_of(body):
    model = parse(f"g (float[N, {SIZE}] x) => (float[N, {SIZE}] y) {{ {body} }}", opset=21)
    tensors = {"steps": 0.01 * normal(SIZE, SIZE // 32), "scale": np.float32(0.001), "zero": np.uint8(128)}
    for layer, codes in ("h", CODES), ("y", CODES.T):
        tensors[f"{layer}_nibbles"] = (codes % 16).astype(
            onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.UINT4)
        )
        tensors[f"{layer}_codes"] = codes
        tensors[f"{layer}_packed"] = codes[:, ::2].reshape(SIZE, -1, 16)
    used = {name: x for name, x in tensors.items() if name in body}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), n) for n, x in used.items())
    return model


def two_layers(form):
    return model_of(PRODUCTS[form].format(x="x", y="h") + "  " + PRODUCTS[form].format(x="h", y="y"))


def as_loaded(model, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "loaded.onnx"), 4
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


@pytest.mark.parametrize("form", PRODUCTS)
def test_a_stock_session_makes_no_float_copy_of_an_integer_weight(form, tmp_path):
    loaded = as_loaded(compile_model(two_layers(form), wrt="x"), tmp_path)
    floats = [x for x in loaded.graph.initializer if x.data_type == onnx.TensorProto.FLOAT]
    assert max(np.prod(x.dims) for x in floats) <= SIZE * SIZE / 16


def test_the_backward_pass_does_not_keep_the_forward_pass_s_copy():
    compiled = compile_model(two_layers("pair"), wrt="x")
    assert [x.op_type for x in compiled.graph.node if "h_real" in x.input] == ["MatMul"]


@pytest.mark.parametrize("chunk", [2**23, 100 * SIZE])
@pytest.mark.parametrize("form", ["packed", "pair", "nibbles"])
def test_the_gradient_is_that_of_the_kernel(form, chunk, monkeypatch):
    monkeypatch.setattr(packed, "_CHUNK", chunk)
    source, seed = two_layers(form), normal(3, SIZE)
    matrix = run(source, {"x": np.eye(SIZE, dtype=np.float32)}, optimize=False)["y"]
    found = gradients(compile_model(source, wrt="x"), {"x": normal(3, SIZE)}, {"y": seed})["x"]
    np.testing.assert_allclose(found, seed @ matrix.T, rtol=1e-3, atol=1e-4)


def test_a_loop_does_not_unpack_in_every_iteration():
    body = """n = Constant<value_int=3>()  real = DequantizeLinear(h_codes, scale, zero)
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[N, 256] s) => (bool d, float[N, 256] t)
            { d = Identity(c)  t = MatMul(s, real) }>"""
    assert count(compile_model(model_of(body), wrt="x"), "DequantizeLinear") == 1
