"""Measuring a state on held-out data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.steps.evaluation import Evaluation
from onnx_autodiff.runtime.arrays import Arrays
from onnx_autodiff.runtime.data import Dataset
from onnx_autodiff.runtime.history import Score
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.session import Session


@dataclass(frozen=True)
class Validator:
    session: Session
    evaluation: Evaluation
    data: Dataset
    batch_size: int
    ranks: Ranks

    def score(self, state: Arrays, stopped: Callable[[], bool]) -> Score | None:
        """The means over the whole data, whose batches the ranks share. None if it was `stopped` first."""
        names, ranks, totals = self.evaluation, self.ranks, np.zeros(4)
        for number, (rows, share) in islice(enumerate(self._batches()), ranks.rank, None, ranks.size):
            if stopped():
                break
            outputs = self.session.run(state | self.data.batch(rows) | names.keys.feeds(number))
            found = {name: value.item() for name, value in outputs.items()}
            weight = len(rows) if names.weight is None else found[names.weight]
            right, counted = (sum(found[pair[side]] for pair in names.accuracy) for side in (0, 1))
            totals += share * np.array([found[names.loss] * weight, weight, right, counted])
        if ranks.highest(stopped()):
            return None
        ranks.add_up(totals)
        loss, weight, right, counted = totals.tolist()
        return Score(loss / weight if weight else 0.0, right / counted if counted else None)

    def _batches(self) -> Iterator[tuple[Array, float]]:
        """Rows, and how much they count. A fixed batch takes each left-over example alone, repeated."""
        size = self.batch_size
        for start in range(0, self.data.examples, size):
            rows = np.arange(start, min(start + size, self.data.examples))
            if len(rows) == size or self.data.fixed_batch is None:
                yield rows, 1.0
            else:
                yield from ((np.full(size, row), 1 / size) for row in rows)
