import numpy as np
import onnx
import pytest
from support import normal, parse, run

X, W = normal(8, 2, 4), normal(4, 3)
LABELS, KEEP = np.arange(16).reshape(8, 2) % 3, normal(8, 2) > 0
LOG_P = X @ W - np.logaddexp.reduce(X @ W, -1, keepdims=True)
LOSSES = -np.take_along_axis(LOG_P, LABELS[..., None], -1)[..., 0]
TAGGER = "g (float[N, T, 4] x, bool[N, T] keep) => (float[N, T, 3] y) {{ z = MatMul(x, w)  {} }}"
CLASSIFIER = """g (float[N, 2] x) => (string[N] label, seq(map(string, float[])) y) {
    label, s = ai.onnx.ml.LinearClassifier<coefficients = [0.0, 0.0, 0.0, 0.0], intercepts = [0.0, 0.0],
        classlabels_strings = ["up", "down"], post_transform = "LOGISTIC">(x)
    p = ai.onnx.ml.Normalizer<norm = "L1">(s)
    y = ai.onnx.ml.ZipMap<classlabels_strings = ["up", "down"]>(p) }"""


def trained(autodiff, text, flags, **data):
    model = parse(text)
    if "MatMul" in text:
        model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(model, "model.onnx")
    np.savez("data.npz", **data)
    usual = "train model.onnx --data data.npz --validate data.npz -o tuned.onnx --threads 1 --no-check --json"
    done = autodiff(*f"{usual} {flags}".split())
    assert done.status == 0, done.err
    return done.json


def test_probabilities_that_the_graph_hides_get_their_own_loss(autodiff):
    text = TAGGER.format("p = Softmax(z)  y = LeakyRelu<alpha=1.0>(p)")
    result = trained(autodiff, text, "--loss cross-entropy", x=X, keep=KEEP, labels=LABELS)
    assert [result["loss"], result["validation"][0]["loss"]] == pytest.approx([LOSSES.mean()] * 2, rel=1e-5)
    assert any("are probabilities" in warning for warning in result["warnings"])


@pytest.mark.parametrize("filling", [99, np.nan])
def test_masked_labels_may_be_anything_and_count_for_nothing(autodiff, filling):
    labels, flags = np.where(KEEP, LABELS, filling), "--loss cross-entropy,mask=keep --batch-size 3"
    before = trained(autodiff, TAGGER.format("y = Identity(z)"), flags, x=X, keep=KEEP, labels=labels)
    assert before["validation"][0]["loss"] == pytest.approx(LOSSES[KEEP].mean(), rel=1e-5)
    assert before["validation"][0]["accuracy"] == pytest.approx((LOG_P.argmax(-1) == LABELS)[KEEP].mean())


def test_a_classifier_learns_from_its_own_labels(autodiff):
    x = np.float32([[1, 0], [0, 1]] * 4)
    labels = np.array(["down", "up"] * 4)
    trained(autodiff, CLASSIFIER, "--optimizer sgd,lr=1", x=x, labels=labels)
    assert run(onnx.load("tuned.onnx"), {"x": x})["label"].tolist() == labels.tolist()
