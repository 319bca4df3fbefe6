from pathlib import Path

import pytest
from folders import COLOURS, picture_folder
from published import model_folder, read_table

from onnx_autodiff import AutodiffError, evaluate, export, train

pytestmark = pytest.mark.usefixtures("in_a_folder")
QUICK = {"threads": 1, "no_check": True, "quiet": True}


def test_folders_name_the_classes():
    result = train(
        model_folder("vision"), data=picture_folder(Path("photos")), output="tuned/", epochs=40, threads=1
    )
    assert (result.labels, result.check.status) == (sorted(COLOURS), "passed")
    others = picture_folder(Path("others"), seed=1)
    assert evaluate("tuned", data=others, predictions="answers.csv")["accuracy"] == 1
    assert [row["prediction"] for row in read_table("answers.csv")] == sorted([*COLOURS] * 4)


def test_an_augmented_run_resumes_to_the_same_bytes_and_its_checkpoint_exports_without_flags():
    model = model_folder("vision")
    flags = {"data": picture_folder(Path("photos")), "batch_size": 5, "optimizer": "adamw", **QUICK}
    plain = train(model, output="plain.onnx", epochs=2, **flags)
    whole = train(model, output="whole.onnx", epochs=2, augment="flip,crop", **flags)
    assert plain.losses[0] != whole.losses[0]
    train(model, output="parts.onnx", augment=["crop", "flip"], checkpoint="run", **flags)
    with pytest.raises(AutodiffError, match="--augment was crop flip"):
        train(model, output="parts.onnx", epochs=2, checkpoint="run", resume=True, **flags)
    train(model, output="parts.onnx", epochs=2, augment="flip,crop", checkpoint="run", resume=True, **flags)
    export(model, state="run", output="exported.onnx")
    assert len({Path(f"{name}.onnx").read_bytes() for name in ("whole", "parts", "exported")}) == 1


def test_a_model_for_text_says_what_it_takes():
    with pytest.raises(AutodiffError, match=r"Pictures need one float input .* 'input_ids"):
        evaluate(model_folder("classifier"), data=picture_folder(Path("photos")))


def test_predictions_name_their_files_and_are_csv():
    model, photos = model_folder("vision", id2label=dict(enumerate(COLOURS))), picture_folder(Path("photos"))
    evaluate(model, data=photos, predictions="new/answers.csv")
    rows = read_table("new/answers.csv")
    assert {Path(row["file"]) for row in rows} == set(photos.glob("*/*"))
    assert all(Path(row["file"]).parent.name == row["label"] for row in rows)
    with pytest.raises(AutodiffError, match=r"writes CSV.* 'answers\.csv'"):
        evaluate(model, data=photos, predictions="answers.jsonl")


def test_a_table_is_told_that_the_model_takes_pictures():
    with pytest.raises(AutodiffError, match="This model takes pictures"):
        evaluate(model_folder("vision"), data={"file": ["a.png"], "label": ["red"]})
