import sys

import numpy as np
import onnx
from support import run

from onnx_autodiff.cli.main import main


def accuracy(path, data):
    logits = run(onnx.load(path), {"image": data["image"]})["logits"]
    return np.mean(logits.argmax(axis=1) == data["logits_target"])


def test_the_loop_raises_held_out_accuracy_without_this_package(script, examples, monkeypatch):
    fixtures = examples.parent / "fixtures"
    digits = str(fixtures / "digits.onnx")
    assert main([digits, "-o", "step.onnx", "--loss", "cross-entropy", "--optimizer", "adamw,lr=3e-3"]) == 0
    with monkeypatch.context() as patch:
        for name in "onnx", "onnx_autodiff":
            patch.setitem(sys.modules, name, None)  # Importing it now fails.
        script("plain_loop.py", "step.onnx", fixtures / "digits_train.npz", "state.npz")
    assert main(["export", digits, "--state", "state.npz", "-o", "tuned.onnx"]) == 0

    held_out = np.load(fixtures / "digits_held_out.npz")
    assert accuracy(digits, held_out) < 0.87
    assert accuracy("tuned.onnx", held_out) > 0.93
