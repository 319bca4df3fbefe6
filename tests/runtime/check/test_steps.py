import numpy as np
import onnx
import pytest
from support import compile_model, manifest, normal

from onnx_autodiff.runtime.check.gradcheck import Request, gradcheck

MODEL = """g (float[N, 3] x) => (float[N, 3] y) <float[3] w = {1, 2, -1}, float[3] b = {0.5, 0, 1}>
    { scaled = Mul(x, w)  y = Add(scaled, b) }"""
HALF = """g (float16[N, 2] x) => (float16[N, 2] y) <float16[2] w = {15360, 16384}> { y = Mul(x, w) }"""
ENERGY = "g (float[N] x) => (float e) { e = ReduceSumSquare<keepdims=0>(x) }"
DROPOUT = """g (float[N, 3] x) => (float[N, 3] y) <float[3] w = {1, 2, -1}, float p = {0.5}, bool on = {1}>
    { scaled = Mul(x, w)  y = Dropout(scaled, p, on) }"""
STEP = {"loss": "cross-entropy", "optimizer": "adamw"}


def report_on(model, scratch, inputs=None):
    return gradcheck(Request(model, None, None, inputs, False), scratch, lambda *_: None)


def tampered(model, name, op_type):
    """The model, with `op_type` applied to the tensor `name`."""
    index = next(i for i, node in enumerate(model.graph.node) if name in node.output)
    model.graph.node[index].output[0] = "honest"
    model.graph.node.insert(index + 1, onnx.helper.make_node(op_type, ["honest"], [name]))
    return model


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        (MODEL, STEP),
        (MODEL, STEP | {"accumulate": 2, "clip_norm": 0.1}),
        (HALF, STEP),
        (HALF, STEP | {"weights": "inputs", "accumulate": 2}),
        (DROPOUT, STEP),
        (ENERGY, {"optimizer": "adam", "wrt": "x"}),
    ],
)
def test_the_gradients_inside_a_step_are_checked(text, keywords, tmp_path):
    model = compile_model(text, **keywords)
    report = report_on(model, tmp_path)
    assert report.status == "passed", report.reason
    assert list(report.tensors) == list(manifest(model)["applied"])
    assert all(result.error is not None for result in report.tensors.values())


def test_given_inputs_need_no_state(tmp_path):
    inputs = {"x": normal(2, 3), "y_target": np.array([0, 2])}
    assert report_on(compile_model(MODEL, **STEP), tmp_path, inputs).status == "passed"


@pytest.mark.parametrize("text", [MODEL, HALF])
def test_a_wrong_gradient_inside_a_step_fails(text, tmp_path):
    model = compile_model(text, **STEP)
    report = report_on(tampered(model, manifest(model)["applied"]["w"], "Neg"), tmp_path)
    assert [name for name, result in report.tensors.items() if result.verdict == "failed"] == ["w"]


def test_a_state_that_is_not_finite_fails(tmp_path):
    report = report_on(tampered(compile_model(MODEL, **STEP), "w_next", "Log"), tmp_path)
    assert (report.status, "'w' is not finite" in report.reason) == ("failed", True)
