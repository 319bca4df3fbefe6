import numpy as np
import onnx
import pytest
from support import compile_model, manifest, nodes, parse

from onnx_autodiff import AutodiffError, check, differentiate, train

PRODUCTS = "Conv", "ConvTranspose", "Gemm", "MatMul"


def product_types(model):
    inferred = onnx.shape_inference.infer_shapes(model)
    types = {
        x.name: x.type.tensor_type.elem_type for x in (*inferred.graph.value_info, *inferred.graph.output)
    }
    return [types[node.output[0]] for node in model.graph.node if node.op_type in PRODUCTS]


def test_all_products_are_half_and_the_weights_stay_single(pytestconfig):
    digits = pytestconfig.rootpath / "fixtures/digits.onnx"
    step = compile_model(digits, precision="float16", loss="cross-entropy", optimizer="adamw", tune="gpu")
    assert set(product_types(step)) == {onnx.TensorProto.FLOAT16}
    assert {x.data_type for x in step.graph.initializer if "weight" in x.name} == {onnx.TensorProto.FLOAT}
    assert "loss_scale" in manifest(step)["state"]
    assert check(step).status == "passed"


def test_a_product_of_positions_keeps_its_digits():
    source = parse("""g (int64[N, 1] position, float[N, 2] x) => (float[N, 2] y)
        <float[1, 2] inv_freq = {1, 0.01}, float[2, 2] w = {1, 2, 3, 4}> {
        p = Cast<to=1>(position)  angle = MatMul(p, inv_freq)  c = Cos(angle)
        z = MatMul(x, w)  y = Mul(z, c) }""")
    assert product_types(compile_model(source, precision="float16"))[:2] == [1, 10]


def test_a_loop_casts_its_weight_once():
    source = parse("""g (float[T, 1, 2] x) => (float[T, 1, 2] y) <float[2, 2] w = {0.1, 0.2, 0.3, 0.4}> {
        y = Scan(x) <num_scan_inputs = 1,
            body = b (float[1, 2] row) => (float[1, 2] out) { out = MatMul(row, w) }> }""")
    model = compile_model(source, precision="float16")
    assert [
        node in model.graph.node
        for node in nodes(model)
        if list(node.input) == ["w"] and node.op_type == "Cast"
    ] == [True]
    assert check(model).status == "passed"


def test_training_follows_float32_and_cannot_be_resumed_in_it(pytestconfig, tmp_path):
    fixtures = pytestconfig.rootpath / "fixtures"
    data = {name: x[:128] for name, x in np.load(fixtures / "digits_train.npz").items()}
    flags = {"data": data, "output": tmp_path / "tuned.onnx", "quiet": True, "validate": 0.25}
    plain = train(fixtures / "digits.onnx", no_check=True, **flags)
    half = train(
        fixtures / "digits.onnx", precision="float16", strict=True, checkpoint=tmp_path / "run", **flags
    )
    np.testing.assert_allclose(half.losses, plain.losses, rtol=1e-2)
    assert {x.data_type for x in onnx.load(tmp_path / "tuned.onnx").graph.initializer} == {
        onnx.TensorProto.FLOAT
    }
    with pytest.raises(AutodiffError, match="--precision"):
        train(fixtures / "digits.onnx", checkpoint=tmp_path / "run", resume=True, epochs=2, **flags)


def test_it_says_when_it_changes_nothing():
    with pytest.warns(UserWarning, match="changes nothing"):
        differentiate(parse("g (float[2] x) => (float[2] y) { y = Sin(x) }"), precision="float16")
