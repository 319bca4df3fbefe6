import functools

import numpy as np
import pytest
from support import normal, parse

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.forward.batch_layout import BatchLayout
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.runtime.data.default_loss import default_loss
from onnx_autodiff.runtime.data.matching import match_data

MODEL = """g (float[N, 3, 2, 2] image, int32[N] token, float heat) => (float[N, 3] out)
<float[2, 3] table = {1, 2, 3, 4, 5, 6}, int64[2] axes = {2, 3}>
{ pooled = ReduceMean<keepdims = 0>(image, axes)  row = Gather(table, token)
  out = Sum(pooled, row, heat) }"""
IMAGE, LABELS = normal(4, 3, 2, 2), np.array([0, 2, 1, -100])
GOOD = {"image": IMAGE, "token": np.zeros(4, np.int32), "heat": np.array(1, np.float32), "out_target": LABELS}


@functools.cache
def compiled(loss, text=MODEL):
    return compile_source(load_model(parse(text)), Options(loss=(loss,), optimizer="sgd"))


def matched(changes, loss="cross-entropy"):
    arrays = {name: array for name, array in (GOOD | changes).items() if array is not None}
    return match_data("data.npz", arrays, compiled(loss), BatchLayout())


def spoilt(array, value):
    array = array.astype(float)
    array[2] = value
    return array


@pytest.mark.parametrize(
    "changes",
    [
        {"image": IMAGE.astype(">f8"), "token": np.zeros(4, np.int64), "heat": np.ones(1)},
        {"out_target": LABELS.astype(np.int32)},
        {"out_target": LABELS.astype(float)[:, None]},
        {"out_target": None, "labels": LABELS},
        {"out_target": None, "y": LABELS},
    ],
)
def test_data_is_taken_as_people_save_it(changes):
    data = matched(changes)
    assert (data.examples, data.warnings) == (4, [])
    for name, array in data.batch(np.arange(4)).items():
        np.testing.assert_array_equal(array, GOOD[name], strict=True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"image": None, "images": IMAGE}, "'image' is missing.*Should 'images' be 'image'"),
        ({"out_target": None}, "'out_target' is missing.*'labels'"),
        ({"out_target": None, "y": LABELS, "labels": LABELS}, "each could be the labels"),
        ({"image": IMAGE[:3]}, "unequal lengths: 'image' has 3, 'token' has 4"),
        ({"image": IMAGE[:0], "token": LABELS[:0], "out_target": LABELS[:0]}, "no examples"),
        ({"image": spoilt(IMAGE, np.nan)}, "'image'.* NaN in example 2"),
        ({"image": spoilt(IMAGE, -1e300)}, "'image'.*not finite as float32"),
        ({"image": IMAGE.transpose(0, 2, 3, 1)}, r"channels seem to come last.*transpose\(0, 3, 1, 2\)"),
        ({"out_target": None, "y": LABELS + 1}, "'y'.* 3 in example 1.*3 classes, 0 to 2"),
        ({"out_target": spoilt(LABELS, -1)}, "out of range"),
        ({"out_target": spoilt(LABELS, 0.5)}, "whole numbers"),
        ({"out_target": np.eye(4, 3)}, "soft=true"),
        ({"out_target": np.array(list("abca"))}, "Number the classes"),
        ({"token": np.arange(4)}, "'token'.*the table 'table' has 2 entries"),
        ({"token": np.full(4, 2**32)}, "does not fit the model's int32"),
        ({"heat": np.ones(4)}, "one number"),
    ],
)
def test_a_fault_names_the_array_and_the_cause(changes, words):
    with pytest.raises(AutodiffError, match=words):
        matched(changes)


def test_a_target_must_be_as_long_as_its_sequence():
    text = "g (float[N, T] x) => (float[N, T] out) <float[1] w = {1.23}> { out = Mul(x, w) }"
    with pytest.raises(AutodiffError, match=r"'y'.* 4 along the axis 'T', but 'x' has 5"):
        match_data("data.npz", {"x": normal(2, 5), "y": normal(2, 4)}, compiled("mse", text), BatchLayout())


def test_binary_labels_may_be_integers_but_not_signs():
    signs = np.eye(4, 3, dtype=int) * 2 - 1
    assert matched({"out_target": signs > 0}, "bce-with-logits").examples == 4
    with pytest.raises(AutodiffError, match="takes 0 to 1"):
        matched({"out_target": signs}, "bce-with-logits")


def test_doubtful_data_gets_a_warning():
    unscaled, unused = matched({"image": np.ones_like(IMAGE, np.uint8), "names": LABELS}).warnings
    assert "unscaled" in unscaled
    assert "'names'" in unused


def test_the_loss_is_implied_only_where_there_is_no_doubt():
    def implied(labels):
        return default_loss("data.npz", {"y": labels}, load_model(parse(MODEL)).model, Options())

    assert implied(LABELS) == "cross-entropy"
    assert implied(normal(4, 3)) == "mse"
    with pytest.raises(AutodiffError, match="several losses"):
        implied(np.eye(4, 3))
