import sys
from pathlib import Path

import numpy as np
import pytest
from published import ROWS, model_folder, read_table, run_alone, token_ids

from onnx_autodiff import AutodiffError, evaluate, train

pytestmark = pytest.mark.usefixtures("in_a_folder")
# Two of these labels contradict the training data, so validation improves only at first.
MIXED = [row | {"label": "rate"} if index < 2 else row for index, row in enumerate(ROWS)]
RUN = {"data": ROWS, "optimizer": "adamw,lr=0.02", "batch_size": 4, "threads": 1, "no_check": True}


def test_the_best_epoch_is_kept_and_patience_ends_the_run_also_across_a_checkpoint():
    flags = RUN | {"validate": MIXED, "keep": "best", "patience": 3}
    whole = train(model_folder("classifier"), output="whole/", epochs=50, log="whole/log.csv", **flags)
    losses = [score["loss"] for score in whole.validation]
    assert 1 < whole.kept_epoch == np.argmin(losses) == whole.epochs - 3
    assert whole.stopped_early
    assert evaluate("whole", data=MIXED)["loss"] == pytest.approx(min(losses))
    assert float(read_table("whole/log.csv")[-1]["validation_f1"]) == pytest.approx(
        whole.validation[-1]["f1"]
    )
    for epochs in whole.kept_epoch, whole.kept_epoch + 1, 50:
        parts = train(
            "classifier",
            output="parts/",
            epochs=epochs,
            checkpoint="run",
            resume=epochs > whole.kept_epoch,
            **flags,
        )
    assert parts.losses == whole.losses
    assert Path("parts/onnx/model.onnx").read_bytes() == Path("whole/onnx/model.onnx").read_bytes()


def test_a_checkpoint_without_the_best_weights_says_so():
    flags = RUN | {"validate": MIXED, "checkpoint": "run", "output": "tuned/"}
    with pytest.warns(UserWarning, match="Add --keep best"):
        train(model_folder("classifier"), epochs=40, **flags)
    with pytest.warns(UserWarning, match="best") as warned:
        result = train("classifier", epochs=42, resume=True, keep="best", **flags)
    assert "lacks the weights of its best epoch" in str(warned[0].message)
    assert evaluate("tuned", data=MIXED)["loss"] == pytest.approx(
        result.validation[result.kept_epoch]["loss"]
    )


def test_other_text_or_another_split_is_another_run():
    flags = RUN | {"validate": 0.34, "checkpoint": "run", "output": "tuned/", "optimizer": "sgd,lr=1e-9"}
    assert train(model_folder("classifier"), **flags).steps == 1
    with pytest.raises(AutodiffError, match="differs in 'tokens'"):
        train("classifier", resume=True, max_length=6, **flags)


def test_arrays_get_their_cache_and_positions_filled_in(capsys):
    ids = token_ids(model_folder("decoder"), ROWS[0]["text"])
    data = {"input_ids": np.array([ids]), "labels": run_alone("decoder", ids)[None] + 1}
    with pytest.warns(UserWarning, match="has no 'attention_mask', so every token counts"):
        assert evaluate("decoder", data=data, loss="mse,of=logits")["loss"] == pytest.approx(1)
    assert "'past_0': an empty cache" in capsys.readouterr().err
    with pytest.raises(AutodiffError, match="Should 'attention_masks' be 'attention_mask'"):
        evaluate("decoder", data=data | {"attention_masks": data["input_ids"]}, loss="mse,of=logits")


@pytest.mark.parametrize("library", ["pandas", "polars", "datasets"])
def test_data_frames_are_tables(library):
    module, columns = pytest.importorskip(library), {key: [row[key] for row in ROWS] for key in ROWS[0]}
    frame = module.Dataset.from_dict(columns) if library == "datasets" else module.DataFrame(columns)
    assert evaluate(model_folder("classifier"), data=frame) == evaluate("classifier", data=columns)


def test_a_notebook_gets_one_line_of_progress(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    train(model_folder("classifier"), output="tuned/", **RUN)
    assert "\rTraining ############------------ 1/2 loss " in capsys.readouterr().err
    train("classifier", output="tuned/", quiet=True, **RUN)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"epoch": 2}, "no keyword 'epoch'. Did you mean 'epochs'"),
        ({"epochs": 1.5}, "--epochs takes a whole number"),
        ({"validate": 1.5}, "a fraction between 0 and 1"),
        ({"patience": 2}, "--patience needs --validate"),
        ({"data": 3}, "this is a int"),
        ({"log": 3}, "log takes a path"),
        ({"validate": {"input_ids": np.ones((2, 2))}}, "Give both in one form"),
    ],
)
def test_wrong_keywords(flags, message):
    with pytest.raises(AutodiffError, match=message):
        train(model_folder("classifier"), output="tuned/", **RUN | flags)
