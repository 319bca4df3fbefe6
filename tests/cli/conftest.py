import json
from dataclasses import dataclass
from pathlib import Path

import onnx
import pytest
from support import parse

from onnx_autodiff import Trainer
from onnx_autodiff.cli.main import main

LAYER = """layer (float[N, 2] x) => (float[N, 2] y)
<float[2, 2] w = {1, 2, 3, 4}, float[2] b = {0.5, -0.5}, float scale = {0.1}>
{ product = MatMul(x, w)  shifted = Add(product, b)  scaled = Mul(shifted, scale)  y = Tanh(scaled) }"""


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def autodiff(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds model.onnx."""
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(LAYER), "model.onnx")

    def run(*arguments):
        status = main(list(map(str, arguments)))
        return Done(status, *capsys.readouterr())

    return run


@pytest.fixture
def files():
    """The names in the current folder, apart from the source model."""
    return lambda: sorted(path.name for path in Path().iterdir() if path.name != "model.onnx")


@pytest.fixture
def at_step(monkeypatch):
    """Arranges for something to happen during a later call of `Trainer.step`. The first is a rehearsal."""

    def arrange(step, action):
        calls, original = iter(range(10**6)), Trainer.step

        def spy(trainer, batch):
            if next(calls) == step:
                action(trainer)
            return original(trainer, batch)

        monkeypatch.setattr(Trainer, "step", spy)

    return arrange
