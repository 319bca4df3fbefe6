"""Files of onnxruntime's own quantizers, trained through float masters or adapters and written back."""

import collections
import logging
import warnings

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import compile_model, manifest, normal, parse, run

from onnx_autodiff import AutodiffError, Trainer, check, export

X = normal(64, 2, 6, 6)
NETWORK = """g (float[N, 2, 6, 6] x) => (float[N, 5] y) {
    c = Conv(x, kernel, shift)  r = Relu(c)  f = Flatten(r)
    m = MatMul(f, w1)  a = Add(m, b1)  h = Tanh(a)  y = Gemm<transB=1>(h, w2, b2) }"""
WEIGHTS = {"kernel": (3, 2, 3, 3), "shift": (3,), "w1": (48, 40), "b1": (40,), "w2": (5, 40), "b2": (5,)}


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [{"x": X}]

    def get_next(self):
        return self.left.pop() if self.left else None


def static(form, **settings):
    return lambda source, target: quantization.quantize_static(
        source,
        target,
        Samples(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
        **settings,
    )


def dynamic(source, target):
    quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)


def four_bits(**settings):
    def quantize(source, target):
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(source), **settings)
        quantizer.process()
        onnx.save(quantizer.model.model, target)

    return quantize


FORMS = {
    "QDQ": static("QDQ"),
    "QDQ by channel": static("QDQ", per_channel=True),
    "QOperator": static("QOperator", per_channel=True),
    "dynamic": dynamic,
    "4 bits, padded": four_bits(block_size=32, is_symmetric=True),
    "4 bits with zero points": four_bits(block_size=16, is_symmetric=False),
    "4 bits as QDQ": four_bits(block_size=16, quant_format=quantization.QuantFormat.QDQ),
}


@pytest.fixture(scope="module", params=FORMS)
def source(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("quantized"), parse(NETWORK, opset=21)
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(0.2 * normal(*shape), name))
    onnx.save(model, folder / "float.onnx")
    logging.disable()
    FORMS[request.param](folder / "float.onnx", folder / "model.onnx")
    logging.disable(logging.NOTSET)
    return folder / "model.onnx"


def makeup(path):
    graph = onnx.load(path).graph
    tensors = ((x.name, x.data_type, *x.dims) for x in graph.initializer)
    return collections.Counter([*(node.op_type for node in graph.node), *tensors])


def outputs(path):
    return run(onnx.load(path), {"x": X}, optimize=False)["y"]


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def trained(source, steps, width=5, **flags):
    step = compile_model(source, loss="mse", optimizer="adam,lr=0.01", **flags)
    trainer, batch = Trainer(step, threads=1), {"x": X, "y_target": 3 * X[:, 0, 0, :width]}
    losses = [trainer.step(batch)["loss"] for _ in range(steps)]
    return trainer, losses, run(step, batch | dict(trainer.state), optimize=False)["y"]


def test_untrained_masters_give_the_same_file_back(source, tmp_path):
    trainer, _, y = trained(source, 0, quantized="train")
    export(source, state=trainer, output=tmp_path / "tuned.onnx")
    assert distance(y, outputs(source)) < 1e-3
    for old, new in zip(
        *(onnx.load(x).graph.initializer for x in (source, tmp_path / "tuned.onnx")), strict=True
    ):
        before, after = (onnx.numpy_helper.to_array(x).astype(float) for x in (old, new))
        np.testing.assert_allclose(after, before, rtol=1e-5, err_msg=old.name)


def test_the_tuned_file_has_the_same_operators_and_computes_what_was_trained(source, tmp_path):
    trainer, losses, y = trained(source, 60, quantized="train")
    export(source, state=trainer, output=tmp_path / "tuned.onnx")
    assert losses[-1] < 0.3 * losses[0]
    assert makeup(tmp_path / "tuned.onnx") == makeup(source)
    assert distance(outputs(tmp_path / "tuned.onnx"), y) < 2e-3
    assert distance(run(onnx.load(tmp_path / "tuned.onnx"), {"x": X})["y"], y) < 0.05  # With fusions.


def test_the_check_compares_every_master(source):
    compiled = compile_model(source, quantized="train", loss="mse")
    report, masters = check(compiled), [x for x in manifest(compiled)["gradients"] if "gain" not in x]
    assert report.status == "passed", report.reason
    assert len(masters) == len(WEIGHTS)
    assert {report.tensors[name].verdict for name in masters} == {"passed"}


def test_merging_keeps_the_operators_and_reports_its_error(source, tmp_path, capsys):
    trainer, _, y = trained(source, 30, lora="rank=4")
    export(source, state=trainer, output=tmp_path / "merged.onnx", merge=True)
    assert makeup(tmp_path / "merged.onnx") == makeup(source)
    assert distance(outputs(tmp_path / "merged.onnx"), y) < 0.4 * distance(outputs(source), y)
    assert "Rounding adds an error of" in "".join(capsys.readouterr())


def test_merging_past_a_folded_relu_is_a_warning(source, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as heard:
        export(source, state=trained(source, 1, lora="rank=4")[0], output=tmp_path / "m.onnx", merge=True)
    has_one = any(x.op_type == "QLinearConv" for x in onnx.load(source).graph.node)
    assert any("behind a Relu" in str(x.message) for x in heard) == has_one


def test_the_bias_of_a_single_output_follows_its_layer_s_scales(tmp_path):
    model = parse(NETWORK.replace("N, 5", "N, 1"), opset=21)
    for name, shape in (WEIGHTS | {"w2": (1, 40), "b2": (1,)}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(0.2 * normal(*shape), name))
    onnx.save(model, tmp_path / "float.onnx")
    FORMS["QDQ"](tmp_path / "float.onnx", tmp_path / "model.onnx")
    export(
        tmp_path / "model.onnx",
        state=trained(tmp_path / "model.onnx", 30, 1, quantized="train")[0],
        output=tmp_path / "t.onnx",
    )
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(tmp_path / "t.onnx").graph.initializer}
    np.testing.assert_allclose(
        stored["b2_quantized_scale"], stored["h_scale"] * stored["w2_scale"], rtol=1e-5
    )


def test_a_weight_that_an_unknown_layout_shares_stays_frozen():
    text = """g (float[N, 2] x) => (float[N, 2] y) <int8[2, 2] q = {1, 2, 3, 4}, float s = {0.1}> {
        w = DequantizeLinear(q, s)  m = MatMul(x, w)  k = Cast<to=1>(q)  y = MatMul(m, k) }"""
    with pytest.raises(AutodiffError, match="finds no integer weight"):
        compile_model(text, quantized="train")


def test_adapters_exclude_training_the_integers():
    with pytest.raises(AutodiffError, match="Choose one"):
        compile_model(NETWORK, quantized="train", lora="rank=2")
