"""Files that release 0.1.0 wrote still open, and give the values that they gave then."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import manifest, run

from onnx_autodiff import Trainer, check
from onnx_autodiff.cli.main import main
from onnx_autodiff.runtime.checkpoints.file import read_state

SHAPING = "--lora rank=2,alpha=4 --new-head 3"
RESUME = (
    f"train model.onnx --data data.npz -o tuned.onnx {SHAPING} --loss cross-entropy "
    "--optimizer adamw,lr=0.05 --batch-size 4 --seed 1 --threads 1 --checkpoint . --resume"
)


@pytest.fixture(autouse=True)
def _in_a_copy(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(pytestconfig.rootpath / "fixtures" / "format-1", tmp_path / "copy"))


def assert_stored(name, values):
    np.testing.assert_allclose(values, np.load("expected.npz")[name], rtol=1e-4, atol=1e-5)


def tuned_logits():
    return run(onnx.load("tuned.onnx"), {"x": np.load("data.npz")["x"]})["logits"]


def test_the_training_model_passes_the_check():
    assert manifest(onnx.load("step.onnx"))["format"] == 1
    assert main(["check", "step.onnx", "--strict"]) == 0
    verdicts = {name: result.verdict for name, result in check("step.onnx", "data.npz").tensors.items()}
    assert verdicts == dict.fromkeys(["w.lora_A", "w.lora_B", "head", "bias"], "passed")


def test_trainer_runs_the_training_model():
    trainer, batch = Trainer("step.onnx"), dict(np.load("data.npz"))
    assert_stored("step_losses", [trainer.step(batch)["loss"] for _ in range(5)])
    assert trainer.state["step"] == 5


def test_export_reads_the_checkpoint():
    assert main(f"export model.onnx --state checkpoint.safetensors -o tuned.onnx {SHAPING}".split()) == 0
    assert_stored("logits_after_2_epochs", tuned_logits())


def test_export_reads_the_flags_in_the_checkpoint(capsys):
    other = SHAPING.replace("alpha=4", "alpha=8")
    assert main(f"export model.onnx --state checkpoint.safetensors -o tuned.onnx {other}".split()) == 1
    assert "--lora was rank=2,alpha=4" in capsys.readouterr().err


@pytest.mark.parametrize("epochs", [2, 4])
def test_a_resumed_run_ends_where_an_unbroken_one_did(capsys, epochs):
    assert main(f"{RESUME} --epochs {epochs} --log log.csv --json".split()) == 0
    printed = capsys.readouterr()
    assert "after step 6" in printed.err
    assert_stored(f"logits_after_{epochs}_epochs", tuned_logits())
    assert [score["epoch"] for score in json.loads(printed.out)["validation"]] == [0, 1, 2]
    rows = csv.DictReader(Path("log.csv").read_text().splitlines())
    assert sum(bool(row["loss"]) for row in rows) == 3 * epochs


@pytest.mark.parametrize("name", ["tables", "adapters", "window", "towers", "float16"])
def test_a_run_goes_on_with_the_weights_and_the_state_that_it_had(monkeypatch, name):
    monkeypatch.chdir("runs")
    flags = json.loads(Path("flags.json").read_text())[name]
    before = set(read_state(name))
    assert (
        main(f"train {name}/model.onnx {flags} -o tuned.onnx --checkpoint {name} --resume --epochs 2".split())
        == 0
    )
    assert before <= set(read_state(name))
    found = run(onnx.load("tuned.onnx"), {"x": np.load("data.npz")["x"]})["y"]
    np.testing.assert_allclose(found, np.load("expected.npz")[name], atol=2e-3 if name == "float16" else 1e-5)
