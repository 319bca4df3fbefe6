import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from published import log_softmax, write_table
from support import normal, parse

from onnx_autodiff import AutodiffError, evaluate, train

pytestmark = pytest.mark.usefixtures("in_a_folder")
X = normal(30, 3)


def linear(outputs):
    model = parse(f"g (float[N, 3] x) => (float[N, {outputs}] y) {{ y = MatMul(x, w) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(3, outputs), "w"))
    onnx.save(model, "model.onnx")
    return "model.onnx"


def table(name, answers, order="abc"):
    return write_table(
        "data.csv", [{name: y} | dict(zip(order, x, strict=False)) for x, y in zip(X, answers, strict=True)]
    )


def test_whole_numbers_are_targets_for_one_output_and_classes_for_several():
    y = np.arange(30) % 4
    assert evaluate(linear(1), data=table("target", y))["loss"] == pytest.approx(
        np.mean((X @ normal(3, 1) - y[:, None]) ** 2)
    )
    wanted = -log_softmax(X @ normal(3, 4))[range(30), y].mean()
    assert evaluate(linear(4), data=table("label", y))["loss"] == pytest.approx(wanted)


def test_named_classes_get_a_head_and_a_configuration():
    data = table("Label", np.where(X[:, 0] > 0, "high", "low"))
    train(
        linear(4), data=data, output="tuned/", optimizer="adamw,lr=0.2", epochs=30, threads=1, no_check=True
    )
    assert json.loads(Path("tuned/config.json").read_text())["id2label"] == {"0": "high", "1": "low"}
    assert evaluate("tuned", data=data)["accuracy"] > 0.9


def test_the_columns_must_fit_the_input_and_each_other():
    with pytest.raises(AutodiffError, match=r"'x' takes 3 numbers, and 'data\.csv' has 2 "):
        evaluate(linear(1), data=table("target", X[:, 0], "ab"))
    Path(table("target", X[:, 0], "acb")).rename("other.csv")
    with pytest.raises(AutodiffError, match="in the same order"):
        train(linear(1), data=table("target", X[:, 0]), validate="other.csv", output="tuned.onnx")


def test_one_logit_takes_yes_and_no_but_no_labels_of_unknown_order():
    is_yes, logits = X[:, 0] > 0, (X @ normal(3, 1))[:, 0]
    found = evaluate(linear(1), data=table("label", np.where(is_yes, "Yes", "no")), loss="bce-with-logits")
    assert found["loss"] == pytest.approx(np.mean(np.logaddexp(0, logits) - is_yes * logits))
    flags = {"data": table("label", np.where(is_yes, "zebra", "ant")), "output": "t.onnx", "no_check": True}
    with pytest.raises(AutodiffError, match="--new-head 2"):
        train(linear(1), loss="bce-with-logits", **flags)
    with pytest.warns(UserWarning, match="trained head is replaced"):
        assert train(linear(1), **flags).labels == ["ant", "zebra"]


def test_messages_speak_of_columns_and_rows():
    with pytest.raises(AutodiffError, match=r"The column 'Class' of 'data\.csv' has 3 in row 4\."):
        evaluate(linear(3), data=table("Class", np.arange(30) % 3 + 1))
    with pytest.raises(AutodiffError, match=r"The column 'target' .* runs from 0 to 1, .* --loss mse"):
        evaluate(linear(1), data=table("target", np.linspace(0, 1, 30)))


def test_a_regression_has_no_accuracy_in_validation():
    result = train(linear(1), data=table("target", X[:, 0]), validate=0.2, output="t.onnx", no_check=True)
    assert list(result.validation[0]) == ["epoch", "loss", "spearman"]
