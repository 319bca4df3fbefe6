"""Damaged models, flags and data give a result or an AutodiffError. EXAMPLES=2000 makes the run long."""

import contextlib
import functools
import os
from pathlib import Path
from random import Random

import numpy as np
import onnx
import pytest
import safetensors.numpy
from compositions import rows
from fuzzing import damaged_bytes, damaged_model
from programs import random_program
from support import compile_model, parse

from onnx_autodiff import AutodiffError, Trainer, check, differentiate
from onnx_autodiff.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")

SEEDS = range(int(os.environ.get("EXAMPLES", "8")))
FIXTURES = Path(__file__).parents[2] / "fixtures"
DIGITS = FIXTURES / "digits.onnx"
STEP = {"loss": "cross-entropy", "optimizer": "adam"}
SHAPING = [{}, STEP, STEP | {"lora": "rank=2"}, STEP | {"new_head": 3}, {"batch_norm": "train"}]
NUMBERS = ["0", "1", "2", "-1", "0.5", "1e400", "1e-400", "nan", "9" * 30, "", "x", "²"]
WORDS = ["*", "", "[", "=", ",", "a=b", "*=*", "logits", "Relu", "a::b=c", ".", "é\x1b", *NUMBERS]
SETTINGS = {
    "--loss": (["cross-entropy", "mse", "huber", "ctc"], ["of", "axis", "scale", "ignore_index", "delta"]),
    "--optimizer": (["sgd", "adamw", "rmsprop"], ["lr", "momentum", "beta1", "eps", "weight_decay"]),
    "--lora": (["rank=2"], ["rank", "alpha", "target"]),
    "--schedule": (["cosine", "linear"], ["warmup"]),
}
SHARED_FLAGS = ["--wrt", "--freeze", "--stop-gradient", "--tie", "--untie", "--clip-norm", "--accumulate"]
SHARED_FLAGS += ["--new-head", "--memory-budget", "--gradient", "--straight-through", "--loss", "--lora"]
FLAGS = {
    "compile": [*SHARED_FLAGS, "--optimizer", "--of", "--save", "--recompute", "--inputs"],
    "train": [*SHARED_FLAGS, "--optimizer", "--schedule", "--batch-size", "--seed", "--validate"],
}


@functools.cache
def operators():
    return sorted({name for row in rows() for name in row.operators if "::" not in name})


@functools.cache
def examples():
    with np.load(FIXTURES / "digits_train.npz") as arrays:
        return {name: array[:4] for name, array in arrays.items()}


@functools.cache
def training_step():
    return compile_model(DIGITS, **STEP)


def damaged_arrays(random):
    name, array = random.choice(list(examples().items()))
    dtype = random.choice(["f2", "f8", "i1", "u8", "?", "c8", "U3", "S3", "O", ">f4", "M8[s]"])
    others = [array[:0], array[1:], array[0], array[None], array.T, array * np.nan, array + 100, -array - 1]
    rest = {key: value for key, value in examples().items() if key != name}
    changed = [{name: other} for other in [*others, *[array.astype(int).astype(dtype)] * 4]]
    return rest | random.choice([*changed, {}, {"other": array}])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command, which must end in success or in a refusal that it meant."""
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **examples())

    def run(*words):
        status, message = main([*map(str, words)]), capsys.readouterr().err
        assert status in (0, 1, 2), message
        assert "Unexpected" not in message, message

    return run


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_operators(seed):
    random = Random(seed)
    row = random.choice(rows())
    model = row.model(dynamic=random.random() < 0.3)
    for _ in range(10):
        with contextlib.suppress(AutodiffError):
            differentiate(damaged_model(model, random, operators()), wrt=row.wrt, **row.options)


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_programs(seed):
    random = Random(seed)
    model = parse(random_program(seed)[0])
    for _ in range(3):
        with contextlib.suppress(AutodiffError):
            differentiate(damaged_model(model, random, operators()))


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_networks(seed):
    random = Random(seed)
    for _ in range(3):
        with contextlib.suppress(AutodiffError):
            differentiate(damaged_model(onnx.load(DIGITS), random, operators()), **random.choice(SHAPING))


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_training_models(seed):
    model = damaged_model(training_step(), Random(seed), operators())
    with contextlib.suppress(AutodiffError):
        Trainer(model, threads=1).step(examples())
    with contextlib.suppress(AutodiffError):
        reason = check(model, examples()).reason
        assert "unexpected" not in reason, reason


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_model_files(seed, command):
    Path("model.onnx").write_bytes(damaged_bytes(DIGITS.read_bytes(), Random(seed)))
    command("inspect", "model.onnx")
    command("model.onnx", "-o", "out.onnx", "--no-check")


@pytest.mark.parametrize("seed", SEEDS)
def test_odd_flag_values(seed, command):
    random = Random(seed)
    name = random.choice(list(FLAGS))
    flag, value = random.choice(FLAGS[name] + [f for f in FLAGS[name] if f in SETTINGS]), random.choice(WORDS)
    if flag in SETTINGS:
        kinds, keys = SETTINGS[flag]
        value = f"{random.choice(kinds)},{random.choice(keys)}={value}"
    usual = (
        ["--data", "data.npz", "--epochs", 1] if name == "train" else ["--no-check"] * (flag != "--inputs")
    )
    loss = ["--loss", "cross-entropy"] * (flag not in ("--loss", "--of"))
    command(name, DIGITS, "-o", "out.onnx", *usual, *loss, "--optimizer", "sgd", f"{flag}={value}")


@pytest.mark.parametrize("seed", SEEDS)
def test_odd_arrays(seed, command):
    arrays = damaged_arrays(Random(seed))
    with contextlib.suppress(AutodiffError):
        Trainer(training_step(), threads=1).step(arrays)
    np.savez("odd.npz", **arrays)
    command("train", DIGITS, "-o", "out.onnx", "--data", "odd.npz", "--epochs", 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_data_files(seed, command):
    random = Random(seed)
    np.savez_compressed("packed.npz", **examples())
    safetensors.numpy.save_file(examples(), "data.safetensors")
    Path("folder").mkdir()
    for name, array in examples().items():
        np.save(f"folder/{name}.npy", array)
    path = Path(random.choice(["data.npz", "packed.npz", "data.safetensors", f"folder/{name}.npy"]))
    path.write_bytes(damaged_bytes(path.read_bytes(), random))
    command("train", DIGITS, "-o", "out.onnx", "--data", path.parts[0], "--epochs", 1)
