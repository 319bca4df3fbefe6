"""`autodiff train` loses no work, and writes nothing misleading."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file
from support import normal
from weights import stored, with_weights

from onnx_autodiff.runtime.checkpoints.file import read_record, read_state

X, Y, W = normal(10, 4), normal(10, 3, seed=1), normal(4, 3, seed=2)
LINEAR = "g (float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }"
RESUME = "--checkpoint saved --resume"


@pytest.fixture
def train(autodiff):
    """Three steps an epoch, the last of them short. Later flags override these."""
    onnx.save(with_weights(LINEAR, w=W), "model.onnx")
    np.savez("data.npz", x=X, labels=Y)
    usual = "train model.onnx --data data.npz -o tuned.onnx --optimizer sgd,lr=0.1 --batch-size 4 --threads 1"
    return lambda flags="", loss="mse": autodiff(*f"{usual} --loss {loss} --no-check --json {flags}".split())


def tuned(path="tuned.onnx"):
    return stored(onnx.load(path))["w"]


def gradient(w):
    return 2 * X.T @ (X @ w - Y) / Y.size


def test_a_resumed_run_notices_one_other_number(train):
    train(RESUME)
    save_file({"y_target": Y.astype(float), "x": X}, "moved.safetensors")
    assert train(f"{RESUME} --data moved.safetensors").json["warnings"] == []
    other = X.copy()
    other[7, 2] += 0.001
    np.savez("data.npz", x=other, labels=Y)
    for epochs in 1, 2:
        assert re.search("other data.*'x'", train(f"{RESUME} --epochs {epochs}").json["error"])


def test_scores_of_other_validation_data_are_dropped(train):
    train(f"{RESUME} --validate data.npz")
    np.savez("other.npz", x=X[:5], labels=Y[:5])
    result = train(f"{RESUME} --validate other.npz --epochs 2").json
    assert [score["epoch"] for score in result["validation"]] == [1, 2]
    assert "validated on other data" in result["warnings"][0]


def test_a_resumed_run_takes_another_rate_and_clipping(train):
    train(f"{RESUME} --batch-size 10")
    before, slope = tuned(), gradient(tuned())
    done = train(f"{RESUME} --batch-size 10 --epochs 2 --optimizer sgd,lr=0.02 --clip-norm 0.5")
    assert "lr was 0.1, and is 0.02" in done.err
    np.testing.assert_allclose(before - tuned(), 0.01 * slope / np.linalg.norm(slope), atol=1e-6)


def test_a_folder_is_locked_until_its_holder_dies(train):
    Path("saved").mkdir()
    code = (
        "import filelock; held = filelock.FileLock('saved/.lock'); held.acquire(); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert "another run is using it" in train(RESUME).json["error"]
        holder.kill()
    assert train(RESUME).status == 0


def test_a_run_holds_its_folder(train, at_step):
    second = []
    at_step(2, lambda _: second.append(train(RESUME)))
    assert train(RESUME).status == 0
    assert "another run is using it" in second[0].json["error"]


def test_an_infinite_moment_is_reported_and_saved(train, at_step):
    at_step(2, lambda trainer: trainer.state.update({"w_v": np.full((4, 3), np.inf)}))
    (warning,) = train("--checkpoint saved --optimizer adam --epochs 2").json["warnings"]
    assert "'w_v' infinite" in warning
    assert read_record("saved")["step"] == 6


@pytest.mark.parametrize("flags", ["", "--checkpoint out/saved"])
def test_a_failed_write_leaves_a_checkpoint_to_go_on_from(train, at_step, flags):
    train("--accumulate 2 -o whole.onnx")
    Path("out").mkdir()
    at_step(3, lambda _: (shutil.rmtree("out"), Path("out").touch()))
    message = train(f"--accumulate 2 -o out/tuned.onnx {flags}").json["error"]
    assert "--checkpoint 'tuned.onnx.checkpoint' --resume" in message
    assert train("--accumulate 2 --checkpoint tuned.onnx.checkpoint --resume").status == 0
    np.testing.assert_array_equal(tuned(), tuned("whole.onnx"))


@pytest.mark.parametrize(("name", "step"), [("data.npz", 2), ("held.npz", 3)])
def test_data_that_is_saved_again_ends_the_run_at_a_checkpoint(train, at_step, name, step):
    shutil.copy("data.npz", "held.npz")
    os.utime(name, (0, 0))
    at_step(2, lambda _: np.savez(name, x=-X, labels=Y))
    assert f"'{name}' was changed" in train("--validate held.npz").json["error"]
    assert read_record("tuned.onnx.checkpoint")["step"] == step
    assert not Path("tuned.onnx").exists()


def test_the_last_window_reaches_the_model_and_its_score_but_not_the_checkpoint(train):
    result = train(f"{RESUME} --accumulate 4 --validate data.npz").json
    np.testing.assert_allclose(tuned(), W - 0.1 * gradient(W), atol=1e-6)
    assert result["validation"][-1]["loss"] == pytest.approx(np.mean((X @ tuned() - Y) ** 2), rel=1e-5)
    assert (result["updates"], result["skipped_updates"]) == (1, 0)
    np.testing.assert_array_equal(read_state("saved")["w"], W)
    resumed = train(f"{RESUME} --accumulate 4 --validate data.npz --epochs 2").json
    whole = train("--accumulate 4 --validate data.npz --epochs 2 -o whole.onnx").json
    assert resumed["validation"] == whole["validation"]
    np.testing.assert_array_equal(tuned(), tuned("whole.onnx"))


def test_skipped_updates_are_counted_and_none_at_all_is_an_error(train, at_step):
    onnx.save(with_weights(LINEAR.replace("float", "float16"), w=W.astype(np.float16)), "model.onnx")
    np.savez("data.npz", x=X, labels=100 * Y)

    def overflowing(flags):
        at_step(1, lambda trainer: trainer.state.update({"loss_scale": 3e38}))
        return train(f"--optimizer sgd,lr=0.01 {flags}").json

    assert "every update (3) was skipped" in overflowing("")["error"]
    assert not Path("tuned.onnx").exists()
    result = overflowing("--epochs 5")
    assert 3 < result["skipped_updates"] == 15 - result["updates"] < 15
    assert "skipped" in result["warnings"][0]


def test_a_run_that_changes_nothing_says_so(train):
    np.savez("data.npz", x=0 * X, labels=Y)
    (warning,) = train().json["warnings"]
    assert "No weight has changed" in warning


def test_validation_that_ends_worse_gets_a_warning(train):
    assert train("--validate data.npz").json["warnings"] == []
    (warning,) = train("--validate data.npz --optimizer sgd,lr=0.1,maximize=true").json["warnings"]
    assert "worse than it began" in warning
    assert train("--validate data.npz --optimizer sgd,lr=1e-6,maximize=true").json["warnings"] == []


def test_validation_gives_each_loss_as_one_batch_would(train):
    labels = np.array([0, -100, -100, -100, 1, 2, 0, 1, -100, 2])
    np.savez("data.npz", x=X, y_target=labels, z_target=Y)
    text = """g (float[N, 4] x) => (float[N, 3] y, float[N, 3] z, float total)
        { y = MatMul(x, w)  z = Neg(y)  total = ReduceSumSquare<keepdims = 0>(y) }"""
    onnx.save(with_weights(text, w=W), "model.onnx")
    onnx.save(with_weights("g (float[N, 3] y) => (float s) { s = ReduceL1<keepdims = 0>(y) }"), "own.onnx")
    logits = X @ W
    entropy = (np.log(np.exp(logits).sum(1)) - logits[range(10), labels % 100])[labels >= 0].mean()
    want = np.sum((logits + Y) ** 2) * 0.01 + entropy + np.abs(logits).sum()
    result = train(
        "--loss cross-entropy,of=y --loss own.onnx --validate data.npz", "mse,of=z,reduction=sum,scale=0.01"
    )
    assert result.json["validation"][0]["loss"] == pytest.approx(want, rel=1e-5)
