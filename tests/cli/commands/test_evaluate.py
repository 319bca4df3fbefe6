from pathlib import Path

import numpy as np
import pytest
from published import LABELS, ROWS, log_softmax, model_folder, read_table, run_alone, token_ids, write_table
from support import normal


def test_predictions_come_in_the_table_s_order_with_a_confusion_matrix(autodiff):
    folder = model_folder("classifier")
    log_p = log_softmax(np.array([run_alone(folder, token_ids(folder, row["text"])) for row in ROWS]))
    flags = "--predictions", "answers.csv", "--plot", "confusion.png", "--batch-size", 4, "--json"
    found = autodiff("evaluate", folder, "--data", write_table("data.csv", ROWS), *flags).json
    rows = read_table("answers.csv")
    assert [row["prediction"] for row in rows] == [LABELS[x] for x in log_p.argmax(1)]
    assert [float(row["probability"]) for row in rows] == pytest.approx(np.exp(log_p.max(1)), rel=1e-5)
    assert found["accuracy"] == np.mean(
        [row["prediction"] == x["label"] for row, x in zip(rows, ROWS, strict=True)]
    )
    assert (found["examples"], found["files"]) == (6, ["answers.csv", "confusion.png"])
    assert Path("confusion.png").read_bytes().startswith(b"\x89PNG")


def test_arrays_are_measured_and_no_input_is_overwritten(autodiff):
    x, y = normal(9, 2), 2 * normal(9, 2, seed=1)
    np.savez("data.npz", x=x, labels=y)
    wanted = np.mean((np.tanh(0.1 * (x @ [[1, 2], [3, 4]] + [0.5, -0.5])) - y) ** 2)
    assert (
        f"9 examples\n  loss      {wanted:#.4g}\n  spearman"
        in autodiff("evaluate", "model.onnx", "--data", "data.npz").out
    )
    done = autodiff("evaluate", "model.onnx", "--data", "data.npz", "--predictions", "data.npz")
    assert (done.status, "would overwrite the input" in done.err) == (1, True)
