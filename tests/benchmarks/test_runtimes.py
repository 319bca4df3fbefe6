import importlib
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from releases import needs_recent
from support import normal, parse

from onnx_autodiff.compiler.manifest import Manifest

SCRIPT = Path(__file__).parents[2] / "benchmarks/runtimes"
NEEDS_OPENVINO = pytest.mark.skipif(not find_spec("openvino"), reason="needs the runtimes extra")
NEEDS_NODE = pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js and npm")
CLASSIFIER = """g (float[N, 64] x) => (float[N, 64] logits) {
    h = MatMul(x, w)  n = LayerNormalization(h, scale)  logits = Tanh(n) }"""
# Fails if anything would reach the network, and shows whether the package that reports was loaded.
WATCHED_IMPORT = """
import runpy, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        print(event)
        raise OSError(event)
sys.addaudithook(refuse)
runpy.run_path(sys.argv[1])["openvino"].Core()
print([name for name, module in sys.modules.items() if module and name.startswith("openvino_telemetry")])
"""


def compare(*arguments):
    command = [sys.executable, "-B", SCRIPT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def models(tmp_path):
    """A model with external data and two stored cases, and a bare one that only onnxruntime runs."""
    folder = tmp_path / "models/classifier"
    folder.mkdir(parents=True)
    model = parse(CLASSIFIER)
    for name, weight in ("w", normal(64, 64)), ("scale", normal(64)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    for batch in 2, 5:
        np.savez(folder / f"case{batch}.npz", **{"in/x": normal(batch, 64)})
    onnx.save(parse("g (float[2, 2] x) => (float y) { y = Det(x) }", opset=28), folder.parent / "late.onnx")
    return folder.parent


@pytest.fixture
def script(monkeypatch):
    """Imports a file of the script."""
    monkeypatch.syspath_prepend(SCRIPT)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return importlib.import_module


@pytest.mark.parametrize(
    "runtime",
    [
        pytest.param("web", marks=[pytest.mark.web, NEEDS_NODE]),
        pytest.param("openvino", marks=NEEDS_OPENVINO),
    ],
)
def test_a_runtime_trains_the_models_that_it_runs(runtime, models, tmp_path):
    needs_recent("opset 28")
    done = compare(models, "--runtimes", runtime, "--cache", tmp_path / "npm")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| classifier | ok | ok | ok |" in done.stdout
    assert "| late | does not run |  |  |" in done.stdout
    assert "runs 1 of 2 models and trains 1 of those, with 0 wrong." in done.stdout


@NEEDS_OPENVINO
def test_openvino_reports_nothing_and_leaves_the_home_folder_alone(tmp_path):
    # Without the variables by which openvino would know of a CI job.
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    command = [sys.executable, "-B", "-c", WATCHED_IMPORT, SCRIPT / "on_openvino.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == "[]\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("program", "seconds", "reason"),
    [
        ("import os; os.kill(os.getpid(), 9)", 60, "its process crashed"),
        ("import time; time.sleep(60)", 0.2, "time limit"),
        ("import os; exit('telemetry off: ' + os.environ['ORT_DISABLE_TELEMETRY'])", 60, "telemetry off: 1"),
    ],
)
def test_a_child_that_fails_is_one_verdict(program, seconds, reason, script, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    trial = script("trials").Trial(tmp_path, [tmp_path / "model.onnx"], [], faults=None)
    verdict = script("engines").Engine("mock", [sys.executable, "-c", program]).judge(trial, seconds)
    assert verdict.outcome.name == "FAILS"
    assert reason in verdict.reason


def test_rounding_passes_and_a_small_mistake_does_not(script):
    want = {"w": normal(50), "zero": normal(5) * 1e-7}

    def faults(**changes):
        return list(script("verdicts").faults_in_gradients(want | changes, want, list(want)))

    assert not faults(w=want["w"] * 1.0001, zero=-want["zero"])
    for wrong in want["w"] * 1.01, want["w"][:1], want["w"] * np.nan:
        assert re.match("'w' (is off|has shape)", faults(w=wrong)[0])


@pytest.mark.parametrize(("name", "error"), [("w", 1e-4), ("w_m", 0.05), ("w_v", 0.1), ("step", 1)])
def test_a_mistake_in_any_state_is_found(name, error, script):
    g = normal(50)
    want = {"w": normal(50, seed=1), "w_m": g, "w_v": g**2, "step": np.array(1)}
    manifest = Manifest(state={key: key for key in want}, applied={"w": "g"})
    assert not list(script("verdicts").faults_in_step(want, want, manifest))
    (fault,) = script("verdicts").faults_in_step(want | {name: want[name] + error}, want, manifest)
    assert fault.startswith(f"'{name}' is off")


@pytest.mark.parametrize(
    ("source", "step", "others", "passes"),
    [
        ("OK", "FAILS", 19, True),
        ("OK", "FAILS", 18, False),
        ("OK", "NO_REFERENCE", 18, False),
        ("OK", "WRONG", 99, False),
        ("WRONG", "WRONG", 1, True),
        ("FAILS", "FAILS", 0, False),
    ],
)
def test_the_score_counts_only_models_whose_source_runs(source, step, others, passes, script):
    verdicts = script("verdicts")

    def row(**outcomes):
        return {"mock": {trial: verdicts.Verdict(verdicts.Outcome[x]) for trial, x in outcomes.items()}}

    rows = {str(i): row(source="OK", step="OK") for i in range(others)}
    assert script("table").passes(rows | {"odd": row(source=source, step=step)}) == passes


def test_a_folder_without_models_is_an_error(tmp_path):
    done = compare(tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "neither a model nor a folder" in done.stderr
