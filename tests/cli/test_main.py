import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from onnx_autodiff.passes import stages


def test_help_loads_no_heavy_library():
    script = """import sys
from onnx_autodiff.cli.main import main
for command in [], ["compile"], ["check"], ["inspect"], ["ops"]:
    assert main([*command, "--help"]) == 0
assert not {"numpy", "onnx", "onnx_ir", "onnxruntime", "rich"} & set(sys.modules)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--stop-gradient" in done.stdout


def test_the_package_runs_as_a_module():
    done = subprocess.run(
        [sys.executable, "-m", "onnx_autodiff", "--version"], capture_output=True, text=True
    )
    assert done.stdout == f"onnx-autodiff {version('onnx-autodiff')}\n"


@pytest.mark.parametrize(
    "words",
    [
        "model.onnx -o t.onnx",
        "-o t.onnx model.onnx",
        "compile model.onnx -o t.onnx",
        "-q compile model.onnx -o t.onnx",
    ],
)
def test_compile_is_the_default_command(autodiff, files, words):
    assert autodiff(*words.split(), "--no-check").status == 0
    assert files() == ["t.onnx"]


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("model.onnx", 2, "--output"),
        ("model.onnx -o t.onnx --wtr w", 2, "--wrt"),
        ("model.onnx -o t.onnx --ties some", 2, "split"),
        ("model.onnx -o t.onnx --gradient F", 2, "DOMAIN::NAME=FILE"),
        ("model.onnx -o t.onnx --strict --no-check", 2, "--no-check"),
        ("model.onnx -o t.onnx --backward t.onnx", 2, "t.onnx"),
        ("inspct model.onnx", 2, "'inspect'"),
        ("absent.onnx -o t.onnx", 1, "absent.onnx"),
        ("model.onnx -o t.onnx --wrt prodcut", 1, "'product'"),
        ("model.onnx -o model.onnx", 1, "overwrite"),
        ("model.onnx -o .", 1, "folder"),
        ("model.onnx -o t.onnx --inputs absent.npz", 1, "absent.npz"),
        ("check model.onnx", 1, "manifest"),
    ],
)
def test_a_failure_has_its_status_and_cause_also_as_json(autodiff, files, words, status, cause):
    done = autodiff(*words.split(), "--json")
    assert done.status == done.json["exit_status"] == status
    assert cause in done.err
    assert cause in done.json["error"]
    assert "Traceback" not in done.err
    assert files() == []


def test_no_arguments_is_wrong_usage(autodiff):
    done = autodiff()
    assert (done.status, done.out) == (2, "")
    assert "Usage" in done.err


def test_a_bug_shows_its_traceback_only_on_request(autodiff, monkeypatch):
    monkeypatch.setattr(stages, "lower", lambda *_: 1 / 0)
    done = autodiff("model.onnx", "-o", "t.onnx")
    assert done.status == 1
    assert "--debug" in done.err
    assert "Traceback" not in done.err
    assert "Traceback" in autodiff("model.onnx", "-o", "t.onnx", "--debug").err


def test_an_interrupt_keeps_the_earlier_output(autodiff, files, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("onnx_autodiff.runtime.jobs.compile.check_files", interrupt)
    Path("t.onnx").write_text("earlier")
    assert autodiff("model.onnx", "-o", "t.onnx").status == 130
    assert (files(), Path("t.onnx").read_text()) == (["t.onnx"], "earlier")


@pytest.mark.parametrize("flag", ["--lr", "--learning-rate"])
def test_a_learning_rate_is_pointed_to_the_optimizer(autodiff, flag):
    done = autodiff("train", "model.onnx", "--data", "data.npz", "-o", "t.onnx", flag, "0.1")
    assert done.status == 2
    assert "--optimizer adamw,lr=" in " ".join(done.err.split())
