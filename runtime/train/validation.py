"""Measuring a state on held-out data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np

from onnx_autodiff.passes.evaluation import Evaluation, Term
from onnx_autodiff.runtime.checkpoints.history import Score
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.engine.ort import Session
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.microbatches import Microbatch, split_batch


@dataclass(frozen=True)
class Validator:
    session: Session
    evaluation: Evaluation
    data: Dataset
    batch_size: int
    ranks: Ranks

    def score(self, state: Arrays, stopped: Callable[[], bool]) -> Score | None:
        """What the whole data would give as one batch. The ranks share it. None if it was `stopped` first."""
        names, ranks = self.evaluation, self.ranks
        # A numerator and a denominator for each term, and then for the accuracy.
        totals = np.zeros((len(names.terms) + 1, 2))
        for number, (rows, factor) in islice(enumerate(self._batches()), ranks.rank, None, ranks.size):
            if stopped():
                break
            outputs = self.session.run(state | self.data.batch(rows) | names.keys.feeds(number))
            found = {name: float(value.item()) for name, value in outputs.items()}
            accuracy = [sum(found[pair[side]] for pair in names.accuracy) for side in (0, 1)]
            totals += factor * np.array([*(_weighed(x, found, len(rows)) for x in names.terms), accuracy])
        if ranks.all_max(stopped()):
            return None
        ranks.all_sum(totals)
        *losses, (right, counted) = totals.tolist()
        pairs = zip(names.terms, losses, strict=True)
        loss = sum(total if term.is_sum else total / (weight or 1) for term, (total, weight) in pairs)
        return Score(loss, right / counted if counted else None)

    def _batches(self) -> Iterator[Microbatch]:
        for start in range(0, self.data.examples, self.batch_size):
            rows = np.arange(start, min(start + self.batch_size, self.data.examples))
            yield from split_batch(rows, 1, self.data.fixed_batch)


def _weighed(term: Term, found: Mapping[str, float], examples: int) -> list[float]:
    weight = 1 if term.is_sum else examples if term.divisor is None else found[term.divisor]
    return [found[term.value] * weight if weight else 0, weight]  # A mean over nothing may be NaN.


def review_scores(scores: Mapping[int, Score]) -> list[str]:
    """A warning if validation ends worse than it began."""
    if len(scores) < 2 or (last := scores[max(scores)].loss) <= (first := scores[min(scores)].loss):
        return []
    if math.isnan(first):
        return []
    best = min(scores, key=lambda epoch: (math.isnan(scores[epoch].loss), scores[epoch].loss))
    advice = (
        "Lower the optimizer's lr" if best == min(scores) else f"It was best after epoch {best}. Stop there"
    )
    return [
        f"Validation ends worse than it began: its loss went from {first:.4g} to {last:.4g}. "
        f"{advice}, or check that the two files hold the same kind of data."
    ]
