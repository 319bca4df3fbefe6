import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import compile_model, manifest, normal, parse

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.runtime.data.default_loss import default_loss
from onnx_autodiff.runtime.data.targets import class_indices, counted_entries, target_doubts

MAPS = "g (float[N, 3, H, W] x, bool[N, H, W] keep) => (float[N, 3, H, W] y) { y = Neg(x) }"
ONE_HOT = np.moveaxis(np.eye(3)[np.random.default_rng(0).integers(0, 3, (4, 5, 6))], -1, 1)
KEEP = normal(4, 5, 6) > 0
ZIPPED = """g (float[N, 2] x) => (seq(map({key}, float[])) y) {{
    p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_{key}s = [{labels}]>(p) }}"""
NAMED, NUMBERED = ZIPPED.format(key="string", labels='"no", "yes"'), ZIPPED.format(key="int64", labels="7, 1")
LINEAR = """g (float[N, 1] x) => (string[N] label, float[N, 2] p) { label, p = ai.onnx.ml.LinearClassifier<
    coefficients = [-1.0, 1.0], intercepts = [0.0, 0.0], classlabels_strings = ["no", "yes"],
    post_transform = "LOGISTIC">(x) }"""


def entry(text, loss):
    (found,) = manifest(compile_model(text, loss=loss))["losses"].values()
    return found


def doubts(loss, target, text=MAPS, keep=KEEP):
    return target_doubts("It", target, entry(text, loss), {"keep": keep})


@pytest.mark.parametrize(
    ("loss", "target", "message"),
    [
        ("cross-entropy,soft", ONE_HOT, "add axis=1"),
        ("kl-div,logits", ONE_HOT, "add axis=1"),
        ("kl-div,log_target,axis=1", ONE_HOT, "not their logs"),
    ],
)
def test_a_sure_fault_is_an_error(loss, target, message):
    with pytest.raises(AutodiffError, match=message):
        doubts(loss, target)


@pytest.mark.parametrize(
    ("loss", "target", "keywords", "message"),
    [
        ("cross-entropy,soft,axis=1", ONE_HOT / 2, {}, "add up to 0.5"),
        ("cross-entropy,axis=1", np.full((4, 5, 6), -100), {}, "only the ignored label"),
        ("mse,mask=keep", ONE_HOT, {"keep": KEEP & False}, "0 everywhere"),
        ("mse", 255 * ONE_HOT, {"text": MAPS.replace("Neg", "Sigmoid")}, "runs from 0 to 255"),
    ],
)
def test_a_doubt_is_a_warning(loss, target, keywords, message):
    (warning,) = doubts(loss, target, **keywords)
    assert message in warning


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        ("cross-entropy,soft,axis=1,mask=keep", np.where(KEEP[:, None], ONE_HOT, np.nan)),
        ("kl-div", ONE_HOT),
        ("mse", 255 * ONE_HOT),
    ],
)
def test_suitable_targets_raise_no_doubt(loss, target):
    assert not doubts(loss, target)


def test_the_mask_is_laid_over_the_target():
    loss = entry(MAPS, "mse,mask=keep")
    assert_array_equal(counted_entries(loss, {"keep": KEEP}, ONE_HOT.shape)[:, 2], KEEP)
    with pytest.raises(AutodiffError, match="Pad or crop"):
        counted_entries(loss, {"keep": KEEP[:, 1:]}, ONE_HOT.shape)


def implied(text, labels):
    return default_loss("data.npz", {"labels": np.array(labels)}, load_model(parse(text)).model, Options())


@pytest.mark.parametrize(
    ("text", "labels"),
    [(NAMED, ["yes", "no", "yes"]), (LINEAR, [b"yes", b"no", b"yes"]), (NUMBERED, [1, 7, 1])],
)
def test_a_classifier_takes_its_own_labels(text, labels):
    indices, warnings = class_indices("It", np.array(labels), entry(text, implied(text, labels)))
    assert (indices.tolist(), warnings) == ([1, 0, 1], [])


def test_other_labels_are_positions_or_an_error():
    loss = entry(NUMBERED, "cross-entropy,of=y")
    indices, (warning,) = class_indices("It", np.array([0, 1]), loss)
    assert indices.tolist() == [0, 1]
    assert "taken for positions" in warning
    with pytest.raises(AutodiffError, match="has the label '2', and the model's classes are '7', '1'"):
        class_indices("It", np.array([7, 2]), loss)


def test_strings_are_named_as_the_cause():
    with pytest.raises(AutodiffError, match="holds strings, and the model does not name its classes"):
        implied(MAPS, ["cat", "dog"])
