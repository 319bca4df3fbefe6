import numpy as np
import onnx
import pytest
from support import normal, parse

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.runtime.data import hidden_probabilities
from onnx_autodiff.runtime.data.hidden_probabilities import correct_losses, misread_tensors

# A copy that the analysis of the graph does not look through.
COPIED = "y = LeakyRelu<alpha=1.0>(p)"
X = 1 + np.abs(normal(6, 2, 4))


def compiled(body, loss, w):
    model = parse(f"g (float[N, 2, 4] x) => (float[N, 2, C] y) {{ z = MatMul(x, w)  {body} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    return compile_source(load_model(model), Options.parse(loss=loss, optimizer="sgd"))


@pytest.mark.parametrize(
    ("activation", "loss"), [("Softmax", "cross-entropy"), ("Sigmoid", "bce-with-logits")]
)
def test_the_first_batch_shows_probabilities(activation, loss):
    result = compiled(f"p = {activation}(z)  {COPIED}", ["mse", loss], normal(4, 3))
    losses, (warning,) = correct_losses(result, {"x": X})
    assert losses == ("mse", f"{loss},probabilities")
    assert "probabilities=false" in warning


@pytest.mark.parametrize("weight", [0, 0.05, 1])
def test_logits_that_start_between_0_and_1_stay_logits(weight):
    result = compiled(f"p = Identity(z)  {COPIED}", "bce-with-logits", weight * np.abs(normal(4, 3)))
    assert correct_losses(result, {"x": X}) == (("bce-with-logits",), [])


def test_probabilities_along_another_axis_are_refused():
    result = compiled(f"p = Softmax<axis=1>(z)  {COPIED}", "cross-entropy", normal(4, 3))
    with pytest.raises(AutodiffError, match="Add axis=1"):
        correct_losses(result, {"x": X})


@pytest.mark.parametrize(("body", "keys"), [("y = Identity(z)", ""), ("y = Abs(z)", ",probabilities=false")])
def test_nothing_runs_for_a_linear_layer_or_on_the_users_word(body, keys, monkeypatch):
    result = compiled(body, f"cross-entropy{keys}", normal(4, 8))
    monkeypatch.delattr(hidden_probabilities, "Session")
    assert correct_losses(result, {"x": X}) == (result.options.loss, [])


def test_values_alone_raise_a_doubt():
    losses = {"y_target": {"loss": "cross-entropy", "of": "y", "assumed_logits": [0]}}
    (message,) = misread_tensors(losses, {"y": X / X.sum(-1, keepdims=True)})
    assert "probabilities=true" in message
    assert misread_tensors(losses, {"y": np.linspace(0, 1, 40)})
    assert not misread_tensors(losses, {"y": X})
    assert not misread_tensors(losses, {"y": np.full((4, 2), 0.5)})
