"""Measures a model on data, with the forward pass alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np

from onnx_autodiff.passes.forward.evaluation import Measures, Term
from onnx_autodiff.runtime.checkpoints.history import Score
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.engine.ort import Session
from onnx_autodiff.runtime.measure.metrics import Meter
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.microbatches import Microbatch, split_batch


@dataclass(frozen=True)
class Validator:
    session: Session
    measures: Measures
    data: Dataset
    batch_size: int
    ranks: Ranks
    meter: Meter

    def score(
        self,
        state: Arrays,
        stopped: Callable[[], bool] = lambda: False,
        advance: Callable[[int, int], None] = lambda done, total: None,
    ) -> Score | None:
        """Return what all the data would give as one batch, or None if it was `stopped` first.

        Each rank takes a shard of the batches.
        """
        names, ranks, done = self.measures, self.ranks, 0
        # A numerator and a denominator for each term, and then for the accuracy.
        totals = np.zeros((len(names.terms) + 1, 2))
        self.meter.reset()
        for number, (rows, factor) in islice(enumerate(self._batches()), ranks.rank, None, ranks.size):
            if stopped():
                break
            batch = self.data.batch(rows)
            outputs = self.session.run(state | batch | names.keys.feeds(number))
            if (scores := outputs.pop(names.scores or "", None)) is not None:
                self.meter.add(rows, scores, batch)
            found = {name: float(value.item()) for name, value in outputs.items()}
            accuracy = [sum(found[pair[side]] for pair in names.accuracy) for side in (0, 1)]
            totals += factor * np.array([*(_weighed(x, found, len(rows)) for x in names.terms), accuracy])
            advance(done := done + round(factor * len(rows)), self.data.examples)
        if ranks.all_max(stopped()):
            return None
        ranks.all_sum(totals)
        *losses, (right, counted) = totals.tolist()
        pairs = zip(names.terms, losses, strict=True)
        terms = [total if term.is_sum else total / (weight or 1) for term, (total, weight) in pairs]
        return {
            "loss": sum(terms),
            "accuracy": right / counted if counted else None,
            **self.meter.metrics(terms[0], ranks),  # Without a teacher's terms.
        }

    def _batches(self) -> Iterator[Microbatch]:
        data = self.data
        order = np.arange(data.examples) if data.lengths is None else np.argsort(data.lengths, kind="stable")
        size = data.fixed_batch or self.batch_size
        for start in range(0, data.examples, size):
            yield from split_batch(order[start : start + size], 1, data.fixed_batch)


def _weighed(term: Term, found: Mapping[str, float], examples: int) -> list[float]:
    weight = 1 if term.is_sum else examples if term.divisor is None else found[term.divisor]
    return [found[term.value] * weight if weight else 0, weight]  # A mean over nothing may be NaN.
