"""These need a WebGPU provider and a Vulkan driver. docs/runtimes.md says how to get one without a GPU."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from support import compile_model, normal, parse, run

from onnx_autodiff import Trainer, train
from onnx_autodiff.compiler.errors import CheckFailed
from onnx_autodiff.passes.targets import webgpu
from onnx_autodiff.runtime.engine.ort import Session
from onnx_autodiff.runtime.engine.providers import find_provider

ROOT = Path(__file__).parents[3]
DIGITS, DATA = ROOT / "fixtures/digits.onnx", dict(np.load(ROOT / "fixtures/digits_train.npz"))
pytestmark = pytest.mark.webgpu


def convolution(channels, group=1):
    model = parse(
        f"g (float[6, {channels}, 5, 5] x) => (float[6, 8, 3, 3] y) {{ y = Conv<group={group}>(x, w) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(8, channels // group, 3, 3), "w"))
    return model


@pytest.mark.parametrize(("channels", "group"), [(6, 1), (9, 1), (4, 4), (10, 2), (20, 1)])
@pytest.mark.parametrize("wrt", ["x", "*[xw]"])
def test_the_convolutions_that_it_gets_wrong_are_avoided(channels, group, wrt):
    model = compile_model(convolution(channels, group), wrt=wrt, tune="gpu")
    feeds = {"x": normal(6, channels, 5, 5), "y_grad": normal(6, 8, 3, 3)}
    found = Session(model.SerializeToString(), provider=find_provider("webgpu")).run(feeds)
    for name, want in run(model, feeds).items():
        assert_allclose(found[name], want, atol=1e-4, err_msg=name)


def test_state_stays_on_the_device_and_follows_the_cpus():
    step = compile_model(DIGITS, loss="cross-entropy", optimizer="sgd,lr=0.1,momentum=0.9", tune="gpu")
    ours, theirs = Trainer(step, provider="webgpu"), Trainer(step)
    for start in 0, 8, 16:
        batch = {name: x[start : start + 8] for name, x in DATA.items()}
        assert_allclose(ours.step(batch)["loss"], theirs.step(batch)["loss"], rtol=1e-4)
    assert ours.state.buffers["head.weight"].is_on_device
    for name, want in theirs.state.items():
        assert_allclose(ours.state[name], want, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("flags", [{"accumulate": 3}, {"precision": "float16"}])
def test_counters_survive_the_runs_that_update_nothing(flags):
    step = compile_model(DIGITS, wrt="head.*", loss="cross-entropy", optimizer="adamw", tune="gpu", **flags)
    trainer, batch = Trainer(step, provider="webgpu"), {name: x[:8] for name, x in DATA.items()}
    for run_number in range(7):
        if run_number == 2 and "precision" in flags:
            trainer.state["loss_scale"] = np.float32(2**40)
        trainer.step(batch)
    assert trainer.state["step"] == 2


def test_a_provider_that_differs_from_the_cpu_trains_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(webgpu._SPELLINGS, "Conv", lambda *_, **__: None)
    onnx.save(convolution(6), tmp_path / "model.onnx")
    data = {"x": normal(6, 6, 5, 5), "y_target": normal(6, 8, 3, 3)}
    with pytest.raises(CheckFailed, match="WebGpuExecutionProvider and the CPU differ"):
        train(
            tmp_path / "model.onnx", data=data, output=tmp_path / "tuned.onnx", provider="webgpu", quiet=True
        )


def test_the_summary_names_what_fell_back(tmp_path, capsys):
    text = """g (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
        z = MatMul(x, w)  [odd] y = Selu(z) }"""
    onnx.save(parse(text), tmp_path / "model.onnx")
    data = {"x": normal(4, 2), "y_target": normal(4, 2, seed=1)}
    train(tmp_path / "model.onnx", data=data, output=tmp_path / "tuned.onnx", provider="webgpu")
    assert "Selu: 'odd'" in "".join(capsys.readouterr())


def test_a_device_that_is_not_there_is_refused(tmp_path):
    """In a new process, because one keeps the first device that it opens."""
    command = [sys.executable, "-m", "onnx_autodiff", "train", DIGITS, "-o", tmp_path / "tuned.onnx"]
    flags = ["--data", ROOT / "fixtures/digits_held_out.npz", "--provider", "webgpu,device_id=99"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "device 99" in result.stderr


def test_the_command_trains_in_float16_as_well_as_in_float32_and_exits_cleanly(tmp_path):
    np.savez(tmp_path / "data.npz", **{name: x[:256] for name, x in DATA.items()})
    shutil.copy(DIGITS, tmp_path)
    command = [
        sys.executable,
        "-m",
        "onnx_autodiff",
        "train",
        "digits.onnx",
        "--data",
        "data.npz",
        "-o",
        "t.onnx",
    ]
    command += ["--validate", "0.25", "--provider", "webgpu", "--precision", "float16", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plain = train(
        DIGITS, data=tmp_path / "data.npz", output=tmp_path / "plain.onnx", validate=0.25, quiet=True
    )
    assert json.loads(done.stdout)["validation"][-1]["loss"] == pytest.approx(
        plain.validation[-1]["loss"], rel=0.01
    )


def test_no_float_tensor_leaves_the_device():
    command = [sys.executable, ROOT / "benchmarks/runtimes/host_copies.py", DIGITS]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert rows[-1].startswith("| digits | 0 |")
