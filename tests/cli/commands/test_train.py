import csv
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import names, normal, parse, run

from onnx_autodiff.runtime.checkpoints.file import read_record, read_state

X = normal(22, 4)
LABELS = (X @ normal(4, 3, seed=5)).argmax(1)
NOISY = """g (float[N, 4] x) => (float[N, 3] logits)
<float ratio = {0.3}, bool on = {1}, float[4] gain = {1, 1, 1, 1}, float[4] bias = {0, 0, 0, 0},
 float[4] mean = {0, 0, 0, 0}, float[4] var = {1, 1, 1, 1}>
{ normal = BatchNormalization(x, gain, bias, mean, var)  kept = Dropout(normal, ratio, on)
  logits = MatMul(kept, w) }"""
PLAIN = "g (float[N, 4] x) => (float[N, 3] logits) { logits = MatMul(x, w) }"


def save_model(text, seed=0):
    model = parse(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(4, 3, seed=seed), "w"))
    onnx.save(model, "model.onnx")


@pytest.fixture
def train(autodiff):
    """Three steps an epoch, the last of them short. Later flags override these."""
    save_model(PLAIN)
    np.savez("data.npz", x=X, labels=LABELS)
    usual = (
        "train model.onnx --data data.npz -o tuned.onnx --optimizer adamw,lr=0.1 --batch-size 8 --threads 1"
    )
    return lambda flags="", check="--no-check": autodiff(*f"{usual} {flags} {check}".split())


def measured(path):
    """The loss and the accuracy of a model, with its dropout off."""
    model = onnx.load(path)
    for flag in (x for x in model.graph.initializer if x.name == "on"):
        flag.CopyFrom(onnx.numpy_helper.from_array(np.array(False), "on"))
    return scored(run(model, {"x": X})["logits"])


def scored(logits):
    loss = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(X)), LABELS]
    return {"loss": pytest.approx(loss.mean(), rel=1e-5), "accuracy": np.mean(logits.argmax(1) == LABELS)}


def test_a_run_is_checked_measured_logged_and_written(train, files):
    done = train("--epochs 12 --validate data.npz --log log.csv --json", check="--strict")
    assert done.status == 0, done.err
    assert "cross-entropy, which the labels imply" in done.err
    assert files() == ["data.npz", "log.csv", "tuned.onnx"]
    first, *_, last = done.json["validation"]
    assert first == {"epoch": 0} | measured("model.onnx")
    assert last == {"epoch": 12} | measured("tuned.onnx")
    assert last["accuracy"] > 0.9 > first["accuracy"]
    assert names(onnx.load("tuned.onnx").graph.input) == ["x"]
    rows = list(csv.DictReader(Path("log.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows] == list(range(1, 37))
    assert [bool(row["validation_loss"]) for row in rows] == [False, False, True] * 12


def test_validation_has_no_dropout_and_uses_the_running_statistics(train):
    save_model(NOISY)
    done = train("--epochs 2 --batch-norm train --validate data.npz --checkpoint saved --json")
    assert read_state("saved")["mean"].all()
    assert done.json["validation"][-1] == {"epoch": 2} | measured("tuned.onnx")


def test_validation_follows_statistics_that_the_exporter_merged(train):
    second = "again = BatchNormalization(kept, gain, bias, mean, var)  logits = MatMul(again, w)"
    save_model(NOISY.replace("logits = MatMul(kept, w)", second))
    done = train("--epochs 2 --batch-norm train --validate data.npz --json")
    assert done.json["validation"][-1] == {"epoch": 2} | measured("tuned.onnx")


@pytest.mark.parametrize("flags", ["--lora rank=2,alpha=2", "--new-head 3"])
def test_validation_follows_an_adapted_model(train, flags):
    done = train(f"{flags} --validate data.npz --json")
    assert done.json["validation"][-1] == {"epoch": 1} | measured("tuned.onnx")


def test_a_fixed_batch_size_is_kept_and_validated_exactly(train):
    save_model(PLAIN.replace("N", "8"))
    done = train("--validate data.npz --json")
    weight = onnx.numpy_helper.to_array(onnx.load("tuned.onnx").graph.initializer[0])
    assert done.json["validation"][-1] == {"epoch": 1} | scored(X @ weight)


def test_a_hidden_batch_size_is_found_before_training(train, files):
    save_model(
        """g (float[N, 4] x) => (float[N, 3] logits) <int64[2] wide = {-1, 16}, int64[2] rows = {-1, 4}>
        { fours = Reshape(x, wide)  r = Relu(fours)  back = Reshape(r, rows)  logits = MatMul(back, w) }"""
    )
    assert "--batch-size" in train("--log log.csv").err
    assert files() == ["data.npz"]


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 5), (signal.SIGTERM, 6)])
def test_an_interrupted_run_with_dropout_resumes_bit_for_bit(train, at_step, number, step):
    save_model(NOISY)
    flags = "--epochs 3 --schedule cosine --warmup 2 --accumulate 2 --validate data.npz"
    train(f"{flags} -o whole.onnx --log whole.csv")
    at_step(step, lambda _: signal.raise_signal(number))
    flags += " --checkpoint saved --resume --log log.csv"
    done = train(flags)
    assert (done.status, read_record("saved")["step"]) == (128 + number, step)
    assert "starts afresh" in done.err
    assert not Path("tuned.onnx").exists()
    assert train(flags).status == 0
    assert Path("tuned.onnx").read_bytes() == Path("whole.onnx").read_bytes()
    assert Path("log.csv").read_text() == Path("whole.csv").read_text()


def test_an_interrupted_run_without_a_folder_is_saved_beside_the_output(train, at_step):
    at_step(2, lambda _: signal.raise_signal(signal.SIGINT))
    assert "--checkpoint 'tuned.onnx.checkpoint' --resume" in train().err
    assert "after step 2 of 3" in train("--checkpoint tuned.onnx.checkpoint --resume").err


def test_a_long_epoch_is_saved_on_the_way(train, at_step, monkeypatch):
    monkeypatch.setattr("onnx_autodiff.runtime.train.loop.CHECKPOINT_SECONDS", -1)
    seen = []
    at_step(3, lambda _: seen.append(read_record("saved")["step"]))
    train("--checkpoint saved")
    assert seen == [2]


@pytest.mark.parametrize(
    ("name", "step", "words"), [("w", 5, "not finite (nan) at step 5"), ("w_m", 6, "Step 6 left 'w'")]
)
def test_divergence_keeps_the_last_good_checkpoint(train, at_step, name, step, words):
    at_step(step, lambda trainer: trainer.state.update({name: np.full((4, 3), np.nan)}))
    done = train("--epochs 3 --checkpoint saved")
    assert (done.status, read_record("saved")["step"]) == (1, 3)
    assert words in done.err
    assert np.isfinite(read_state("saved")["w"]).all()
    assert not Path("tuned.onnx").exists()


def test_a_checkpoint_serves_only_its_own_run(train):
    train("--checkpoint saved")
    assert "Add --resume" in train("--checkpoint saved").err
    resume = "--checkpoint saved --resume"
    same = "--loss cross-entropy --optimizer adamw,eps=1e-8,lr=1e-1 --stitch recompute-minimal"
    assert train(f"{resume} {same}").status == 0
    assert "--batch-size was 8, and is 4" in train(f"{resume} --batch-size 4").err
    assert "--optimizer was adamw, and is adam" in train(f"{resume} --optimizer adam,lr=0.1").err
    save_model(PLAIN, seed=1)
    assert "another model" in train(resume).err
    Path("saved/checkpoint.safetensors").write_bytes(b"cut short")
    assert "damaged" in train(resume).err


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--resume", 2, "--checkpoint"),
        ("--warmup 1.5", 2, "--warmup"),
        ("--plot curve.txt", 2, ".png"),
        ("--provider abacus", 1, "CPUExecutionProvider"),
        ("-o model.onnx/tuned.onnx", 1, "Cannot write"),
        ("--log data.npz", 1, "overwrite the input"),
        ("--checkpoint data.npz", 1, "writable folder"),
        ("--validate absent.npz", 1, "absent.npz"),
        ("--wrt x", 1, "is an input"),
    ],
)
def test_mistakes_are_found_before_training(train, at_step, files, flags, status, words):
    at_step(0, lambda _: pytest.fail("It took a step."))
    done = train(flags)
    assert (done.status, files()) == (status, ["data.npz"])
    assert words in done.err


def test_the_loss_curve_is_drawn(train):
    pytest.importorskip("matplotlib")
    assert train("--plot curve.png --validate data.npz").status == 0
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_without_matplotlib_says_what_to_install(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install '.[plot]'" in train("--plot curve.png").err
