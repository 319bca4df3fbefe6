"""Predictions, and the metrics beside loss and accuracy: macro F1, Spearman's correlation and perplexity."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_autodiff.compiler.shapes.facts import Array, facts_of
from onnx_autodiff.passes.forward.evaluation import Evaluation
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.ranks.base import Ranks

METRICS = ("loss", "accuracy", "f1", "spearman", "perplexity")
# Those that are shown in per cent.
FRACTIONS = ("accuracy", "f1")
# The most numbers that a regression may predict for one example, if they are to be kept.
_MOST_VALUES = 1024

Decode = Callable[[Sequence[int]], str]


def metrics_of(losses: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the further metrics of a model with these entries in its manifest's `losses`."""
    if len(losses) != 1:
        return []
    (loss,) = losses
    if loss.get("holds") == "classes":
        return ["perplexity"] if loss.get("shift") else ["f1"] if loss["axes"] == [0] else []
    return [] if "holds" in loss or loss["loss"] == "contrastive" else ["spearman"]


def meter_for(
    evaluation: Evaluation, data: Dataset, labels: Sequence[str] | None = None, decode: Decode | None = None
) -> Meter:
    """Return the meter that suits the loss. Tokens are predicted only with a way to `decode` them."""
    if evaluation.scores is None:
        return Meter(data)
    ((target, loss),) = evaluation.manifest.losses.items()
    if loss["loss"] == "contrastive":
        return NeighbourMeter(data)
    sizes = (facts_of(evaluation.scores).shape or ())[1:]
    values = math.prod(size if isinstance(size, int) else _MOST_VALUES + 1 for size in sizes)
    match metrics_of([loss]):
        case ["f1"]:
            return ClassMeter(data, target, loss["ignore_index"], labels or loss.get("labels"))
        case ["perplexity"]:
            return TokenMeter(data, target, loss["ignore_index"], decode)
        case ["spearman"] if values <= _MOST_VALUES and "mask" not in loss:
            return ValueMeter(data, target, values)
    return Meter(data)


class Meter:
    """Keeps `width` numbers for each example, from the scores of its batch. This one keeps none."""

    # The columns of `predictions`.
    columns: Sequence[str] = ()

    def __init__(self, data: Dataset, width: int = 0) -> None:
        self._kept = np.zeros((data.examples, width))

    @property
    def reads_scores(self) -> bool:
        return bool(self.columns)

    def reset(self) -> None:
        self._kept.fill(0)

    def add(self, rows: Array, scores: Array, batch: Arrays) -> None:
        """Take note of one batch."""

    def metrics(self, loss: float, ranks: Ranks) -> dict[str, float | None]:
        return {}

    def predictions(self) -> Iterator[Sequence[object]]:
        """Return a row for each example, in order."""
        return iter(())


class ClassMeter(Meter):
    columns = "prediction", "probability", "label"

    def __init__(self, data: Dataset, target: str, ignored: int, labels: Sequence[object] | None) -> None:
        super().__init__(data, 3)
        self._target, self._ignored, self._labels = target, ignored, labels

    def add(self, rows: Array, scores: Array, batch: Arrays) -> None:
        self._kept[rows] = np.c_[scores.argmax(1), np.exp(scores.max(1), dtype=float), batch[self._target]]

    def metrics(self, loss: float, ranks: Ranks) -> dict[str, float | None]:
        ranks.all_sum(self._kept)
        return {"f1": macro_f1(*self.pairs())}

    def pairs(self) -> tuple[Array, Array]:
        """Return the true and the predicted class of each example that has a label."""
        labelled = self._kept[self._kept[:, 2] != self._ignored].astype(np.int64)
        return labelled[:, 2], labelled[:, 0]

    def name_of(self, index: float) -> object:
        return int(index) if self._labels is None or index < 0 else self._labels[int(index)]

    def predictions(self) -> Iterator[Sequence[object]]:
        for predicted, probability, truth in self._kept:
            yield self.name_of(predicted), np.float32(probability), self.name_of(truth)


class ValueMeter(Meter):
    def __init__(self, data: Dataset, target: str, values: int) -> None:
        super().__init__(data, 2 * values)
        self._target = target
        suffixes = ["", *(f"_{number}" for number in range(2, values + 1))]
        self.columns = [stem + suffix for stem in ("prediction", "target") for suffix in suffixes]

    def add(self, rows: Array, scores: Array, batch: Arrays) -> None:
        self._kept[rows] = np.c_[scores.reshape(len(rows), -1), batch[self._target].reshape(len(rows), -1)]

    def metrics(self, loss: float, ranks: Ranks) -> dict[str, float | None]:
        """Several values for each example give the mean of their correlations."""
        ranks.all_sum(self._kept)
        found = [x for x in map(spearman, *(side.T for side in self.pairs())) if x is not None]
        return {"spearman": float(np.mean(found)) if found else None}

    def pairs(self) -> tuple[Array, Array]:
        """Return the targets and the predictions."""
        predictions, targets = np.hsplit(self._kept, 2)
        return targets, predictions

    def predictions(self) -> Iterator[Sequence[object]]:
        return (list(row.astype(np.float32)) for row in self._kept)


class NeighbourMeter(Meter):
    """For each anchor, the example in its batch whose text is nearest. Examples count from 1."""

    columns = "prediction", "role", "is_own_positive"

    def __init__(self, data: Dataset) -> None:
        super().__init__(data, 2)

    def add(self, rows: Array, scores: Array, batch: Arrays) -> None:
        group, position = np.divmod(scores.argmax(1), len(scores))
        self._kept[rows[: len(scores)]] = np.c_[rows[position], group]

    def predictions(self) -> Iterator[Sequence[object]]:
        for row, (nearest, group) in enumerate(self._kept.astype(int).tolist()):
            yield nearest + 1, "negative" if group else "positive", int((nearest, group) == (row, 0))


class TokenMeter(Meter):
    """It predicts the likeliest token at each counted place, given the true ones before it."""

    def __init__(self, data: Dataset, target: str, ignored: int, decode: Decode | None) -> None:
        super().__init__(data, 1)
        self._target, self._ignored, self._decode = target, ignored, decode
        self._likeliest: dict[int, Array] = {}
        self.columns = ("prediction", "perplexity") if decode else ()

    def add(self, rows: Array, scores: Array, batch: Arrays) -> None:
        for row, log_p, labels in zip(rows.tolist(), scores, batch[self._target][:, 1:], strict=True):
            (counted,) = np.nonzero(labels != self._ignored)
            self._likeliest[row] = log_p[counted].argmax(1).astype(np.int32)
            self._kept[row] = -log_p[counted, labels[counted]].mean(dtype=float) if len(counted) else math.nan

    def metrics(self, loss: float, ranks: Ranks) -> dict[str, float | None]:
        return {"perplexity": _exp(loss)}

    def predictions(self) -> Iterator[Sequence[object]]:
        assert self._decode is not None
        for row, (loss,) in enumerate(self._kept):
            yield self._decode(self._likeliest[row].tolist()), np.float32(_exp(loss))


def macro_f1(truths: Array, predictions: Array) -> float | None:
    """Return the mean F1 of the classes that are among the labels or the predictions."""
    if not len(truths):
        return None
    mentions = np.bincount(np.r_[truths, predictions])
    hits = np.bincount(truths[truths == predictions], minlength=len(mentions))
    return float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0]))


def spearman(x: Array, y: Array) -> float | None:
    """Return the correlation of the ranks, in which ties get their mean rank. None for a constant."""
    a, b = (ranks - ranks.mean() for ranks in map(_ranks, (x, y)))
    spread = np.linalg.norm(a) * np.linalg.norm(b)
    return float(a @ b / spread) if spread else None


def _ranks(values: Array) -> Array:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - counts / 2)[inverse])


def _exp(x: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(x))
