"""`autodiff train` on models whose batch is fixed, or is not on axis 0."""

import numpy as np
import onnx
import pytest
from support import normal
from tuning import stored, with_weights

X = normal(11, 2, 2)
LABELS = np.array([0, 1, -100, 2, 2, -100, -100, 0, 1, 1, 2])
BAKED = "g (float[{0}, 2, 2] x) => (float[{0}, 3] y) {{ f = Reshape(x, flat)  y = MatMul(f, w) }}"
CELL = """g (float[{0}, 3] x, float[2, {0}, 4] state) => (float[{0}, 4] y) <int64[1] zero = {{0}}> {{
    h, c = Split<num_outputs = 2>(state)  frame = Unsqueeze(x, zero)
    all, last = LSTM<hidden_size = 4>(frame, w, r, "", "", h, c)  y = Squeeze(last, zero) }}"""


@pytest.fixture
def train(autodiff):
    def trained(model, flags, **arrays):
        onnx.save(model, "model.onnx")
        np.savez("data.npz", **arrays)
        usual = "train model.onnx --data data.npz -o tuned.onnx --optimizer sgd,lr=0.1 --threads 1 --json"
        return autodiff(*f"{usual} {flags}".split()).json

    return trained


def tuned():
    return stored(onnx.load("tuned.onnx"))["w"]


def baked(batch, text=BAKED):
    return with_weights(text.format(batch), w=(4, 3), flat=np.array([-1 if batch == "N" else batch, 4]))


@pytest.mark.parametrize(
    ("fixed", "flags"),
    [
        (1, "--batch-size 4 --loss cross-entropy --strict"),
        (4, "--batch-size 8 --loss cross-entropy,reduction=sum --no-check"),
        (4, "--batch-size 5 --loss cross-entropy --loss mse,of=f,reduction=sum --accumulate 2 --no-check"),
    ],
)
def test_a_fixed_batch_trains_as_a_dynamic_one_does(train, fixed, flags):
    flags += " --validate data.npz --epochs 3"
    data = {"x": X, "y_target": LABELS} | ({"f_target": normal(11, 4)} if "mse" in flags else {})
    want, weights = train(baked("N"), flags, **data), tuned()
    found = train(baked(fixed), flags, **data)
    assert found["warnings"] == want["warnings"]
    np.testing.assert_allclose(tuned(), weights, atol=1e-5)
    assert found["validation"] == [pytest.approx(score, rel=1e-5) for score in want["validation"]]


def test_the_output_for_one_example_may_lack_the_batch_axis(train):
    flags = "--batch-size 4 --loss cross-entropy --no-check"
    train(baked("N"), flags, x=X, labels=LABELS)
    weights = tuned()
    text = (
        "g (float[{0}, 2, 2] x) => (float[3] y) {{ f = Reshape(x, flat)  z = MatMul(f, w)  y = Squeeze(z) }}"
    )
    assert "error" not in train(baked(1, text), flags, x=X, labels=LABELS)
    np.testing.assert_allclose(tuned(), weights, atol=1e-6)


def test_batch_statistics_cannot_be_taken_in_parts(train):
    text = "g (float[1, 2, 2] x) => (float[1, 2, 2] y) { y = BatchNormalization(x, w, b, mean, var) }"
    model = with_weights(text, w=(2,), b=(2,), mean=(2,), var=np.float32([1, 2]))
    error = train(model, "--batch-size 4 --batch-norm train --loss mse", x=X, labels=X)["error"]
    assert "fixed at 1" in error


def test_a_state_is_taken_in_either_layout_or_starts_from_zeros(train):
    def weights(batch, **state):
        model = with_weights(CELL.format(batch), w=(1, 16, 3), r=(1, 16, 4))
        result = train(
            model, "--loss mse --batch-size 4 --no-check", x=normal(6, 3), labels=normal(6, 4), **state
        )
        assert result["warnings"] == []
        return tuned()

    state = normal(2, 6, 4)
    declared, zeros = weights("N", state=state), weights("N", state=0 * state)
    assert np.abs(declared - zeros).max() > 1e-3
    np.testing.assert_array_equal(weights("N"), zeros)
    np.testing.assert_allclose(weights(1, state=state.swapaxes(0, 1)), declared, atol=1e-6)
