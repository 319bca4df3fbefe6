from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from support import normal
from weights import stored

from onnx_autodiff.runtime.checkpoints.file import write_checkpoint

STATE = {"w": normal(2, 2), "step": np.array(4)}


@pytest.mark.parametrize("state", ["state.npz", "state.safetensors", "run"])
def test_each_kind_of_state(autodiff, state):
    np.savez("state.npz", **STATE)
    safetensors.numpy.save_file(STATE, "state.safetensors")
    Path("run").mkdir()
    write_checkpoint(Path("run"), STATE, {})
    done = autodiff("export", "model.onnx", "--state", state, "-o", "tuned.onnx", "--json")
    assert (done.status, done.json["files"]) == (0, ["tuned.onnx"])
    np.testing.assert_array_equal(stored(onnx.load("tuned.onnx"))["w"], STATE["w"])


@pytest.mark.parametrize(
    ("trained", "given", "complaint"),
    [
        ("--lora rank=1,alpha=4", "--lora rank=1", "--lora was rank=1,alpha=4, and is rank=1"),
        ("--lora rank=1", "", "--lora was rank=1, and is not given"),
        ("--new-head 2", "", "--new-head was 2, and is not given"),
        ("--tie auto", "", "--tie was auto, and is not given"),
        ("", "--untie w", "--untie was not given, and is w"),
        ("--lora rank=1", "--lora alpha=1,rank=1", None),
        ("--tie auto", "--tie auto", None),
    ],
)
def test_a_checkpoint_needs_the_flags_that_shaped_it(autodiff, trained, given, complaint):
    np.savez("data.npz", x=normal(4, 2), y_target=normal(4, 2))
    train = (
        f"train model.onnx --data data.npz -o trained.onnx --loss mse --checkpoint run --no-check {trained}"
    )
    assert autodiff(*train.split()).status == 0
    done = autodiff(*f"export model.onnx --state run -o tuned.onnx {given}".split())
    if complaint:
        assert (done.status, Path("tuned.onnx").exists()) == (1, False)
        assert complaint in done.err
    else:
        assert Path("tuned.onnx").read_bytes() == Path("trained.onnx").read_bytes()


def test_external_data_stays_external(autodiff):
    model = onnx.load("model.onnx")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.eye(2, dtype=np.float32), "w"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    np.savez("state.npz", **{"w.lora_A": np.ones((2, 1)), "w.lora_B": np.ones((1, 2))})
    done = autodiff(
        "export", "model.onnx", "--state", "state.npz", "-o", "t.onnx", "--lora", "rank=1", "--json"
    )
    assert done.json["files"] == ["t.onnx", "t.onnx.data"]
    np.testing.assert_array_equal(stored(onnx.load("t.onnx"))["w"], np.eye(2) + 1)


@pytest.mark.parametrize("output", ["model.onnx", "state.npz"])
def test_no_input_is_overwritten(autodiff, output):
    np.savez("state.npz", **STATE)
    before = Path(output).read_bytes()
    assert autodiff("export", "model.onnx", "--state", "state.npz", "-o", output).status == 1
    assert Path(output).read_bytes() == before


def test_a_failure_writes_nothing(autodiff, files):
    np.savez("state.npz", other=np.zeros(1))
    done = autodiff("export", "model.onnx", "--state", "state.npz", "-o", "tuned.onnx")
    assert (done.status, files()) == (1, ["state.npz"])
    assert "matches no weight" in done.err


def test_the_check_accepts_a_new_head(autodiff):
    done = autodiff("model.onnx", "-o", "train.onnx", "--new-head", 5, "--strict", "--json")
    assert done.json["check"]["status"] == "passed"
