import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_model, f32, normal, parse, run

from onnx_autodiff import AutodiffError, differentiate

X = f32([300, 0, -300], [1, 2, 0])
LABELS, SHARES = np.array([2, 0]), f32([0, 0.5, 0.5], [1, 0, 0])


def model(body):
    return f"g (float[N, 3] x) => (float[N, 3] y) <int64[2] rows = {{-1, 3}}> {{ {body} }}"


@pytest.mark.parametrize(
    ("body", "loss", "on_logits", "target"),
    [
        ("y = Softmax(x)", "cross-entropy", "cross-entropy", LABELS),
        ("y = LogSoftmax(x)", "cross-entropy", "cross-entropy", LABELS),
        ("y = Softmax(x)", "nll", "cross-entropy", LABELS),
        ("y = Softmax(x)", "kl-div", "kl-div,logits", SHARES),
        ("y = Sigmoid(x)", "bce-with-logits", "bce-with-logits", SHARES),
        (
            "p = Softmax(x)  a = Cast<to=11>(p)  b = Reshape(a, rows)  c = Cast<to=1>(b)  y = Identity(c)",
            "cross-entropy",
            "cross-entropy",
            LABELS,
        ),
    ],
)
def test_the_logits_before_an_activation_are_used(body, loss, on_logits, target):
    with pytest.warns(UserWarning, match="'y' went through .* uses the logits before it"):
        compiled = differentiate(parse(model(body)), loss=loss)
    feeds = {"x": X, "y_target": target}
    got, want = run(compiled, feeds), run(compile_model(model("y = Identity(x)"), loss=on_logits), feeds)
    for name in "loss", "x_grad":
        assert_allclose(got[name], want[name], rtol=1e-6, equal_nan=False)


def test_mse_takes_the_probabilities_themselves():
    results = run(compile_model(model("y = Softmax(x)"), loss="mse"), {"x": X, "y_target": SHARES})
    assert_allclose(results["loss"], np.mean((results["y"] - SHARES) ** 2), rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "loss", "message"),
    [("y = Sigmoid(x)", "cross-entropy", "does not expect"), ("y = Neg(x)", "nll", "log-probabilities")],
)
def test_an_unlikely_pairing_is_reported(body, loss, message):
    with pytest.warns(UserWarning, match=message):
        differentiate(parse(model(body)), loss=loss)


def test_a_softmax_along_another_axis_is_refused():
    text = "g (float[N, 3, 4] x) => (float[N, 3, 4] y) { y = Softmax<axis=1>(x) }"
    with pytest.raises(AutodiffError, match="Add axis=1"):
        compile_model(text, loss="cross-entropy")


def test_a_reshape_that_regroups_the_entries_keeps_the_softmaxs_own_sums():
    text = "g (float[2, 2, 3] x) => (float[2, 6] y) { p = Softmax(x)  y = Flatten(p) }"
    results = run(compile_model(text, loss="cross-entropy"), {"x": normal(2, 2, 3), "y_target": LABELS})
    assert_allclose(results["loss"], -np.log(results["y"][[0, 1], LABELS] / 2).mean(), rtol=1e-5)
