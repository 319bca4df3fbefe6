"""Builds and runs the C++ loop, against the conda prefix that $ONNXRUNTIME_PREFIX names."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from docs.manual import ROOT, Page
from safetensors.numpy import load_file, save_file
from support import normal, parse, run

from onnx_autodiff import Trainer
from onnx_autodiff.cli.main import main

if not os.environ.get("ONNXRUNTIME_PREFIX"):
    pytest.skip("$ONNXRUNTIME_PREFIX does not name a prefix with onnxruntime-cpp", allow_module_level=True)
PREFIX = Path(os.environ["ONNXRUNTIME_PREFIX"]).resolve()
EPOCHS, BATCH_SIZE = 5, 32
DIGITS = "fixtures/digits.onnx"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A checkout in which the manual's commands have run, except the one that makes the prefix."""
    folder = tmp_path_factory.mktemp("cpp")
    (folder / "build").mkdir()
    links = {"fixtures": ROOT / "fixtures", "examples": ROOT / "examples", "build/onnxruntime": PREFIX}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    shells = {"python": [sys.executable], "sh": ["bash", "-e"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        for block in Page(ROOT / "docs/cpp.md").blocks:
            if block.language in shells:
                script = "\n".join(x for x in block.text.splitlines() if not x.startswith("micromamba "))
                subprocess.run([*shells[block.language], "-c", script], cwd=folder, check=True)
    return folder


@pytest.fixture(autouse=True)
def _in_the_checkout(built, monkeypatch):
    monkeypatch.chdir(built)


def train(step="step.onnx", data="digits.safetensors", state="state.safetensors"):
    return subprocess.run(["build/train", step, data, state], capture_output=True, text=True, timeout=120)


def compile_step(source, step, flags):
    assert main([source, "-o", step, "--no-check", *flags.split()]) == 0


def assert_trains_as_python_does(step, data):
    done = train(step, data)
    assert (done.returncode, done.stderr) == (0, "")
    arrays, trainer = load_file(data), Trainer(step, threads=1)
    starts = range(0, len(next(iter(arrays.values()))), BATCH_SIZE)
    batches = [{name: x[start : start + BATCH_SIZE] for name, x in arrays.items()} for start in starts]
    in_python = [np.mean([float(trainer.step(batch)["loss"]) for batch in batches]) for _ in range(EPOCHS)]
    np.testing.assert_allclose([float(x.split()[-1]) for x in done.stdout.splitlines()], in_python, rtol=1e-4)
    state = load_file("state.safetensors")
    assert state.keys() == trainer.state.keys()
    for name, value in state.items():
        np.testing.assert_allclose(value, trainer.state[name], rtol=1e-2, atol=1e-3, strict=True)


def assert_refused(done, complaint):
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert complaint in done.stderr


def accuracy(path):
    held_out = np.load("fixtures/digits_held_out.npz")
    logits = run(onnx.load(path), {"image": held_out["image"]})["logits"]
    return np.mean(logits.argmax(axis=1) == held_out["logits_target"])


def test_the_exported_state_raises_held_out_accuracy():
    assert accuracy(DIGITS) < 0.87
    assert accuracy("tuned.onnx") > 0.93


def test_the_digits_train_as_in_python():
    assert_trains_as_python_does("step.onnx", "digits.safetensors")


def test_another_model_trains_with_its_weights_as_inputs():
    source = """regressor (double[N, 3] x) => (double[N, 2] y) <double[3, 2] w = {1, -2, 0.5, 3, -1, 0.25}>
        { h = MatMul(x, w)  y = Tanh(h) }"""
    onnx.save(parse(source), "source.onnx")
    flags = "--loss mse --optimizer sgd,lr=0.1,momentum=0.9 --clip-norm 1 --accumulate 2 --weights inputs"
    compile_step("source.onnx", "other.onnx", flags)
    save_file({"x": np.float64(normal(70, 3)), "y_target": np.float64(normal(70, 2))}, "other.safetensors")
    assert_trains_as_python_does("other.onnx", "other.safetensors")


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"step": "missing.onnx"}, "cannot load missing.onnx"),
        ({"step": "digits.safetensors"}, "cannot load digits.safetensors as an ONNX model"),
        ({"step": DIGITS}, "digits.onnx is not a training step"),
        ({"data": "missing.safetensors"}, "cannot read missing.safetensors: there is no such file"),
        ({"data": "fixtures/digits_train.npz"}, "digits_train.npz: it is not a .safetensors file"),
        ({"state": "missing/state.safetensors"}, "cannot write missing/state.safetensors"),
    ],
)
def test_a_wrong_file_is_named(files, complaint):
    assert_refused(train(**files), complaint)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"labels": np.zeros(4, np.int64)}, 'but the step takes {"image":"F32","logits_target":"I64"}'),
        ({"image": np.zeros((4, 1, 8, 8))}, 'holds {"image":"F64",'),
        ({"logits_target": np.zeros(3, np.int64)}, "one row for each example, but they have [3,4]"),
        ({"image": np.zeros((4, 64), np.float32)}, "Invalid rank for input: image"),
        ({"logits_target": np.full(4, 10)}, "label_out_of_range"),
        ({"image": np.full((4, 1, 8, 8), np.nan, np.float32)}, "the loss is not finite"),
    ],
)
def test_wrong_data_is_refused(change, complaint):
    data = {name: x[:4] for name, x in load_file("digits.safetensors").items()}
    save_file(data | change, "wrong.safetensors")
    assert_refused(train(data="wrong.safetensors"), complaint)


def test_a_truncated_file_is_refused():
    Path("short.safetensors").write_bytes(Path("digits.safetensors").read_bytes()[:-1])
    assert_refused(train(data="short.safetensors"), "is cut short")


def test_missing_weights_do_not_start_as_zeros():
    compile_step(DIGITS, "bare.onnx", "--loss cross-entropy --optimizer sgd --weights inputs")
    beside = Path("bare.onnx.safetensors")
    save_file({name: x for name, x in load_file(beside).items() if name != "head.bias"}, beside)
    assert_refused(train("bare.onnx"), "lacks the weight 'head.bias'")
    beside.unlink()
    assert_refused(train("bare.onnx"), "cannot read bare.onnx.safetensors")
