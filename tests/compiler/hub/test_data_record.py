"""A tuned model remembers its labels, columns and length, wherever it is written."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from published import LABELS, ROWS, model_folder
from support import normal, parse

from onnx_autodiff import AutodiffError, evaluate, export, train

QUICK = {"threads": 1, "no_check": True, "quiet": True}
X = normal(12, 2)
COLUMNS = {"a": X[:, 0], "b": X[:, 1], "label": ["zebra", "ant", "cow"] * 4}


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse("g (float[N, 2] x) => (float[N, 3] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(2, 3), "w"))
    onnx.save(model, "net.onnx")


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def test_a_file_s_labels_hold_over_its_source_s_configuration():
    folder, tuned = model_folder("classifier"), "classifier/onnx/tuned.onnx"
    result = train(folder, data=ROWS, validate=ROWS, new_head=3, output=tuned, **QUICK)
    assert result.labels == sorted(LABELS) != LABELS
    assert evaluate(tuned, data=ROWS)["loss"] == pytest.approx(result.validation[-1]["loss"])
    assert train(tuned, data=ROWS, output="again/", **QUICK).labels == result.labels
    assert list(json.loads(Path("again/config.json").read_text())["label2id"]) == result.labels


def test_labels_and_columns_outlive_a_folder_and_a_checkpoint():
    train("net.onnx", data=COLUMNS, output="tuned/", **QUICK)
    loss = evaluate("tuned", data=COLUMNS)["loss"]
    result = train("tuned", data=COLUMNS, output="lone.onnx", checkpoint="run", **QUICK)
    assert result.losses == [pytest.approx(loss)]
    export("tuned", state="run", output="exported.onnx")
    assert Path("exported.onnx").read_bytes() == Path("lone.onnx").read_bytes()
    with pytest.warns(UserWarning, match="tuned on the columns 'a', 'b', and number 1 in 'data' is 'b'"):
        evaluate("lone.onnx", data={name: COLUMNS[name] for name in ("b", "a", "label")})


def test_classes_can_be_renamed_in_the_tuned_folder():
    train("net.onnx", data=COLUMNS, output="tuned/", **QUICK)
    before, config = evaluate("tuned", data=COLUMNS), Path("tuned/config.json")
    config.write_text(config.read_text().replace("zebra", "horse"))
    assert evaluate("tuned", data=COLUMNS | {"label": ["horse", "ant", "cow"] * 4}) == before


def test_arrays_record_nothing_and_their_new_head_forgets_the_old_labels():
    arrays = {"x": X, "labels": np.arange(12) % 3}
    train("net.onnx", data=arrays, new_head=3, output="plain.onnx", **QUICK)
    assert metadata("plain.onnx") == {}
    train("net.onnx", data=COLUMNS, output="named.onnx", **QUICK)
    train("named.onnx", data=arrays, new_head=3, output="renewed.onnx", **QUICK)
    assert json.loads(metadata("renewed.onnx")["autodiff.data"]) == {"features": ["a", "b"]}


def test_evaluating_on_longer_texts_than_in_training_is_pointed_out():
    train(model_folder("classifier"), data=ROWS, max_length=9, output="tuned/", **QUICK)
    with pytest.warns(UserWarning, match="3 longer examples.* --max-length 9"):
        evaluate("tuned", data=ROWS)
    assert evaluate("tuned", data=ROWS, max_length=9)["warnings"] == []


@pytest.mark.parametrize("text", ["{", "[]", '{"labels": "ab"}', '{"max_length": "9"}'])
def test_a_damaged_record_is_refused(text):
    model = onnx.load("net.onnx")
    model.metadata_props.add(key="autodiff.data", value=text)
    onnx.save(model, "net.onnx")
    with pytest.raises(AutodiffError, match=r"'autodiff\.data' is damaged"):
        evaluate("net.onnx", data=COLUMNS)
