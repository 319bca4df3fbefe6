import numpy as np
import onnx
import pytest
from support import normal, parse

from onnx_autodiff import Derivatives, Trainer, check, differentiate
from onnx_autodiff.runtime.engine import child_process


def save(body, outputs="float[N, 4] y"):
    gate = ", float[4] gate = {0, 0, 0, 0}" * ("gate" in body)
    text = f"g (float[N, 4] x) => ({outputs}) <float[4] w = {{1, 2, 3, 4}}{gate}> {{ z = Mul(x, w)  {body} }}"
    onnx.save(parse(text), "model.onnx")


def test_the_summary_names_the_results_and_the_check_finds_the_weights_beside_them(autodiff):
    done = autodiff("model.onnx", "-o", "out.onnx", "--mode", "jacobian", "--weights", "inputs", "--json")
    assert done.json["jacobians"] == {"y": {"w": "y_jacobian_w", "b": "y_jacobian_b"}}
    assert "y_jacobian_w  float[N, 2, 2, 2]" in done.err
    assert autodiff("check", "out.onnx", "--strict").status == 0
    assert Derivatives("out.onnx")({"x": normal(3, 2)}).jacobians["y"]["b"].shape == (3, 2, 2)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = Softmax<axis=0>(z)", "float[N, 4] y"),
        ("axis = Constant<value_int=0>()  y = CumSum(z, axis)", "float[N, 4] y"),
        ("s = ReduceSum<keepdims=0>(z)  y = Mul(s, s)", "float y"),
        ("p = Softmax<axis=0>(z)  s = Mul(p, z)  y = ReduceMean<keepdims=0>(s)", "float y"),
        ("m = ReduceMean(z)  gated = Mul(m, gate)  y = Add(z, gated)", "float[N, 4] y"),
        (
            "p = Constant<value_float=0.5>()  on = Cast<to=9>(p)  "
            "d = Dropout(z, p, on)  y = Softmax<axis=0>(d)",
            "float[N, 4] y",
        ),
    ],
)
def test_examples_that_affect_each_other_are_refused_even_unchecked(autodiff, files, body, outputs):
    save(body, outputs)
    done = autodiff(
        "model.onnx", "-o", "out.onnx", "--per-example", "--no-check", *["--wrt=gate"] * ("gate" in body)
    )
    assert (done.status, files()) == (1, [])
    assert "examples of a batch affect each other" in done.err


def test_in_python_that_is_a_warning(autodiff):
    save("y = Softmax<axis=0>(z)")
    with pytest.warns(UserWarning, match="affect each other"):
        differentiate("model.onnx", per_example=True)


@pytest.mark.parametrize(
    "text",
    [
        "(float[T] p, float[N, T] x) => (float[N, T] y) <float[1] w = {2}> { z = Mul(x, w)  y = Add(z, p) }",
        "(float[N, 1] x) => (float[N] y) <float[1] w = {2}> { z = Mul(x, w)  y = Squeeze(z) }",
        """(float[N, 1, T] x) => (float[N, 1, U] y) <float[1, 1, 2] w = {2, 3}> {
        z = Conv<strides=[2]>(x, w)  s = Shape(z)  ones = ConstantOfShape(s)  y = Add(z, ones) }""",
    ],
    ids=["shared positions", "a squeezed batch", "a size that the seed has too"],
)
def test_the_examples_are_found_and_checked(autodiff, text):
    onnx.save(parse(f"g {text}"), "model.onnx")
    done = autodiff("model.onnx", "-o", "out.onnx", "--per-example", "--wrt", "w", "--strict")
    assert done.status == 0, done.err
    assert "w_grad  float[N, 1" in done.err


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMean"])
def test_a_models_own_loss_is_no_mixing(autodiff, reduction):
    save(f"s = Sin(z)  y = {reduction}<keepdims=0>(s)", "float y")
    assert autodiff("model.onnx", "-o", "out.onnx", "--per-example", "--strict").status == 0
    assert Derivatives("out.onnx")({"x": normal(3, 4)}).outputs["y"].shape == (3,)


@pytest.mark.parametrize("forks", [True, False])
def test_a_custom_operator_is_checked_and_trained(autodiff, forks, monkeypatch):
    monkeypatch.setattr(child_process, "CAN_FORK", forks and child_process.CAN_FORK)
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    save("y, above = ai.onnx.contrib.NegPos(z)")
    model = onnx.load("model.onnx")
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    onnx.save(model, "model.onnx")
    backward = """g (float[N, 4] input_0, float[N, 4] output_0_grad) => (float[N, 4] input_0_grad) {
        zero = Constant<value_float=0.0>()  below = Less(input_0, zero)
        input_0_grad = Where(below, output_0_grad, zero) }"""
    onnx.save(parse(backward), "backward.onnx")
    flags = (
        "--gradient",
        "ai.onnx.contrib::NegPos=backward.onnx",
        "--loss",
        "mse",
        "--optimizer",
        "sgd",
        "--strict",
    )
    assert autodiff("model.onnx", "-o", "step.onnx", *flags, "--custom-ops", library).status == 0
    if not forks:
        return
    assert (check("step.onnx").status, check("step.onnx", custom_ops=library).status) == (
        "inconclusive",
        "passed",
    )
    data = {"x": normal(8, 4), "y_target": normal(8, 4, seed=1)}
    assert Trainer("step.onnx", custom_ops=library).step(data)["loss"] > 0
    np.savez("data.npz", **data)
    done = autodiff(
        "train", "model.onnx", "--data", "data.npz", "-o", "tuned.onnx", *flags, "--custom-ops", library
    )
    assert done.status == 0, done.err


def test_a_file_that_is_no_library_is_refused(autodiff):
    done = autodiff("model.onnx", "-o", "out.onnx", "--custom-ops", "model.onnx")
    assert done.status == 1
    assert "Cannot load the operators of" in done.err
