import json
import os
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest
import yaml
from support import manifest

pytestmark = pytest.mark.usefixtures("command_on_path")


@pytest.fixture(autouse=True)
def _model_with_external_data(examples):
    Path("models").mkdir()
    model = onnx.load(examples.parent / "fixtures" / "digits.onnx")
    onnx.save(model, "models/model.onnx", save_as_external_data=True, location="weights.bin")


def backdate():
    """Ages every file alike, so that the next write is newer on any file system."""
    for path in Path().glob("*/*"):
        os.utime(path, (1e9, 1e9))


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_rebuilds_only_when_a_file_that_was_read_changes(examples, monkeypatch):
    monkeypatch.delenv("MAKEFLAGS", raising=False)

    def compiles():
        done = subprocess.run(["make", "-f", examples / "Makefile"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return "--depfile" in done.stdout

    assert compiles()
    first = Path("build/model.onnx").read_bytes()
    assert not compiles()
    backdate()
    assert not compiles()
    Path("models/weights.bin").touch()
    assert compiles()
    assert not compiles()
    assert Path("build/model.onnx").read_bytes() == first


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_github_actions_step_leaves_a_model_and_a_report(examples):
    compiling, uploading = yaml.safe_load((examples / "github-actions.yml").read_text())
    subprocess.run(["bash", "-e", "-c", compiling["run"]], check=True)
    kept = Path(uploading["with"]["path"])
    assert json.loads((kept / "report.json").read_text())["check"]["status"] == "passed"
    assert len(manifest(onnx.load(kept / "model.onnx"))["gradients"]) == 8
