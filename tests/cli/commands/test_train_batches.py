"""`autodiff train` on models whose batch is fixed, or is not on axis 0."""

import numpy as np
import onnx
import pytest
from support import normal
from weights import stored, with_weights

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


def test_a_sequence_for_one_example_is_not_taken_for_a_state(train):
    text = """g (float[N, 2] x, float[1, T, 2] memory) => (float[N, 2] y)
        { m = ReduceMean<keepdims = 0>(memory, axes)  s = Add(x, m)  y = MatMul(s, w) }"""
    w, x, memory, labels = normal(2, 2), normal(6, 2), normal(6, 5, 2), normal(6, 2)
    model = with_weights(text, w=w, axes=np.array([1]))
    result = train(model, "--loss mse --batch-size 6 --no-check", x=x, memory=memory, labels=labels)
    assert result["warnings"] == []
    s = x + memory.mean(1)
    np.testing.assert_allclose(tuned(), w - 0.1 * s.T @ (s @ w - labels) / 6, atol=1e-5)


@pytest.mark.parametrize(("declared", "axis"), [("2, N, past, 2", 1), ("layers, N, 3, 2", 0)])
def test_a_state_shows_its_batch_axis_by_name(train, declared, axis):
    text = f"""g (float[N, 2] x, float[{declared}] state) => (float[N, 2] y)
        {{ m = ReduceSum<keepdims = 0>(state, axes)  s = Add(x, m)  y = MatMul(s, w) }}"""
    w, x, state, labels = normal(2, 2), normal(6, 2), normal(2, 6, 3, 2), normal(6, 2)
    model = with_weights(text, w=w, axes=np.array([0, 2]))
    result = train(model, "--loss mse --no-check", x=x, state=np.moveaxis(state, 1, axis), labels=labels)
    assert result["warnings"] == []
    s = x + state.sum((0, 2))
    np.testing.assert_allclose(tuned(), w - 0.1 * s.T @ (s @ w - labels) / 6, atol=1e-5)


def test_features_that_start_a_recurrent_layer_must_be_in_the_data(train):
    text = """g (float[N, 3] x, float[N, 4] picture) => (float[N, 4] y) <int64[1] zero = {0}> {
        frame = Unsqueeze(x, zero)  h = Unsqueeze(picture, zero)
        all, last = RNN<hidden_size = 4>(frame, w, r, "", "", h)  y = Squeeze(last, zero) }"""
    model = with_weights(text, w=(1, 4, 3), r=(1, 4, 4))
    assert "'picture' is missing" in train(model, "--loss mse", x=normal(6, 3), labels=normal(6, 4))["error"]


def test_resuming_is_not_advised_from_weights_that_give_no_loss(train):
    flags = "--loss mse --optimizer sgd,lr=1e4 --epochs 30 --checkpoint saved --no-check"
    assert "Start again in another folder" in train(baked("N"), flags, x=X, labels=normal(11, 3))["error"]


def test_an_example_may_be_several_streams_with_their_states(train):
    text = """g (float[1, N, 3] x, float[1, N, 4] h) => (float[1, N, 4] y)
        { all, y = RNN<hidden_size = 4>(x, w, r, "", "", h) }"""
    model = with_weights(text, w=(1, 4, 3), r=(1, 4, 4))
    data = {"x": normal(6, 2, 3), "h": normal(6, 2, 4), "labels": normal(6, 2, 4)}
    assert train(model, "--loss mse --no-check", **data)["steps"] == 6


def test_a_model_with_a_state_resumes_with_the_batch_size_of_its_checkpoint(train):
    model, flags = with_weights(CELL.format("N"), w=(1, 16, 3), r=(1, 16, 4)), "--no-check --checkpoint saved"
    data = {"x": normal(6, 3), "labels": normal(6, 4)}
    train(model, f"{flags} --loss mse --batch-size 2", **data)
    assert train(model, f"{flags} --loss mse --resume --epochs 2", **data)["steps"] == 6
