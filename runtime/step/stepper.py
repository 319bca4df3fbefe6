"""Takes the step of a given number: its batch, its learning rate and its RNG keys."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.messages import listing
from onnx_autodiff.passes.step.stateless_rng import Keys
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.engine.ort import RunError
from onnx_autodiff.runtime.step.plan import Plan
from onnx_autodiff.runtime.step.prefetch import Prefetcher
from onnx_autodiff.runtime.step.trainer import Trainer


@dataclass
class Stepper:
    trainer: Trainer
    manifest: Manifest
    keys: Keys
    data: Dataset
    plan: Plan
    reader: Prefetcher

    def take(self, step: int) -> float:
        """Returns the loss."""
        batch = self.reader.batch(self.plan.rows(step), (self.plan.seed, step))
        if step + 1 < self.plan.steps:
            self.reader.expect([self.plan.rows(step + 1)], (self.plan.seed, step + 1))
        batch |= self.keys.feeds(self.plan.seed, step)
        with self._blaming(batch, step):
            return float(self.trainer.step(batch | self._rate(step))[self.manifest.loss].item())

    def _rate(self, step: int) -> Arrays:
        return {self.manifest.learning_rate: np.array(self.plan.learning_rate(step), np.float32)}

    @contextlib.contextmanager
    def _blaming(self, batch: Arrays, step: int) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            fed = {name: x for name, x in batch.items() if x.ndim and name not in self.data.filled}
            shapes = listing([f"'{name}' {list(x.shape)}" for name, x in fed.items() if x.size])
            raise AutodiffError(
                f"The model cannot run the batch of step {step + 1:,} ({shapes}): {error}. "
                "Check the data's shapes, and whether the model needs a certain --batch-size."
            ) from error
