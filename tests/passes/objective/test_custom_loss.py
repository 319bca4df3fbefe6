import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from support import compile_model, manifest, names, normal, parse, run

from onnx_autodiff import AutodiffError

MODEL = "g (float[N, 3] x) => (float[N, 3] y) { hidden = Neg(x)  y = Neg(hidden) }"
REWARD = """g (float[B, 3] y, float[B, 3] reward) => (float loss) <float[3] gain = {1, 2, 3}>
    { hidden = Mul(y, reward)  gained = Mul(hidden, gain)  loss = ReduceSum<keepdims=0>(gained) }"""
X, R = normal(4, 3), normal(4, 3, seed=1)


@pytest.fixture
def saved(tmp_path):
    def save(text, **keywords):
        onnx.save(parse(text, **keywords), tmp_path / "loss.onnx")
        return str(tmp_path / "loss.onnx")

    return save


def test_other_inputs_become_inputs_and_nothing_of_the_loss_is_trained(saved):
    model = compile_model(MODEL, loss=saved(REWARD, opset=13) + ",scale=0.5")
    assert names(model.graph.input) == ["x", "reward"]
    assert model.graph.input[1].type.tensor_type.shape.dim[0].dim_param == "N"
    assert list(manifest(model)["gradients"]) == ["x"]
    assert_allclose(run(model, {"x": X, "reward": R})["x_grad"], R * [0.5, 1, 1.5], rtol=1e-6)
    with pytest.raises(Exception, match="reward/has_the_wrong_shape"):
        run(model, {"x": X, "reward": R[:1]})


def test_a_penalty_on_a_weight_adds_to_a_built_in_loss(saved):
    text = "g (float[N, 3] x) => (float[N, 3] y) <float[3] w = {1, 2, 4}> { y = Mul(x, w) }"
    penalty = saved("g (float[3] w) => (float[1] z) { z = ReduceSumSquare(w) }")
    model = compile_model(text, loss=["mse,reduction=sum", penalty])
    w = np.float32([2, 0, 1])
    results = run(model, {"x": X, "y_target": R, "w": w})
    assert_allclose(results["w_grad"], 2 * ((X * w - R) * X).sum(0) + 2 * w, rtol=1e-5)


def test_a_float32_loss_serves_a_float16_model(saved):
    model = compile_model(MODEL.replace("float", "float16"), loss=saved(REWARD))
    results = run(model, {"x": X.astype(np.float16), "reward": R})
    assert results["loss"].dtype == np.float32
    assert_allclose(results["x_grad"], R * [1, 2, 3], rtol=1e-3)


def test_a_name_for_a_size_does_not_mean_the_models_size_of_that_name(saved):
    text = "g (float[B, 3] y, float[N, 3] r) => (float z) { p = Mul(y, r)  z = ReduceSum<keepdims=0>(p) }"
    results = run(compile_model(MODEL, loss=saved(text)), {"x": X[:1], "r": R})
    assert_allclose(results["x_grad"], R.sum(0, keepdims=True), rtol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[B, 3] out) => (float z) { z = ReduceSum<keepdims=0>(out) }", r"\('out'\).*\('y'\)"),
        ("g (float[B, 4] y) => (float z) { z = ReduceSum<keepdims=0>(y) }", r"float\[B, 4\].*float\[N, 3\]"),
        ("g (float[B, 3] y) => (float[B, 3] z) { z = Neg(y) }", "a loss is one float"),
        ("g (float[B, 3] y) => (int64 z) { z = Size(y) }", "a loss is one float"),
        ("g (float[B, 3] y) => (float[1, 1] a, float[1, 1] b) { a = ReduceSum(y)  b = Neg(a) }", "'a', 'b'"),
    ],
)
def test_mistakes_are_explained(saved, text, message):
    with pytest.raises(AutodiffError, match=f"loss.onnx: .*{message}"):
        compile_model(MODEL, loss=saved(text))


def test_a_missing_file_is_named():
    with pytest.raises(AutodiffError, match=r"--loss absent\.onnx"):
        compile_model(MODEL, loss="absent.onnx")
