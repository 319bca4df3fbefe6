"""What a run has measured so far, and its log."""

from __future__ import annotations

import csv
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError

_STEP_COLUMNS = ("step", "epoch", "learning_rate", "loss")
_LOWER_IS_BETTER = ("loss", "perplexity")

# `loss`, `accuracy` (None where there are no classes), and the job's further metrics.
Score: TypeAlias = dict[str, float | None]


@dataclass
class History:
    steps_per_epoch: int
    # One entry for each step that is done.
    rates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    # By the number of epochs that were done at the time.
    scores: dict[int, Score] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def epochs(self) -> int:
        return self.steps // self.steps_per_epoch

    def mean_loss(self, epoch: int) -> float | None:
        """The mean over the steps of an epoch. Epochs count from 1."""
        end = epoch * self.steps_per_epoch
        return float(np.mean(self.losses[end - self.steps_per_epoch : end])) if epoch else None

    def best_epoch(self, metric: str, since: int = 1) -> int | None:
        """Return the first of the validated epochs that are best by `metric`. NaN is the worst."""
        sign = 1 if metric in _LOWER_IS_BETTER else -1

        def badness(epoch: int) -> float:
            value = self.scores[epoch].get(metric)
            return math.inf if value is None or math.isnan(value) else sign * value

        return min(sorted(epoch for epoch in self.scores if epoch >= since), key=badness, default=None)

    def row(self, step: int, metrics: Sequence[str]) -> list[object]:
        """Steps count from 1."""
        epoch, within = divmod(step, self.steps_per_epoch)
        score = {} if within else self.scores.get(epoch, {})
        numbers = self.rates[step - 1], self.losses[step - 1], *map(score.get, metrics)
        return [step, epoch + bool(within), *("" if x is None else str(np.float32(x)) for x in numbers)]


class Log:
    """A CSV file with one row a step. A resumed run writes it anew, so no row is lost or repeated."""

    def __init__(self, path: Path, history: History, metrics: Sequence[str] = ()) -> None:
        self._path, self._history, self._rows = path, history, 0
        self._metrics = list(dict.fromkeys(["loss", "accuracy", *metrics]))
        self._write("w", [[*_STEP_COLUMNS, *(f"validation_{name}" for name in self._metrics)]])

    def catch_up(self) -> None:
        steps = range(self._rows + 1, self._history.steps + 1)
        self._write("a", (self._history.row(step, self._metrics) for step in steps))
        self._rows = self._history.steps

    def _write(self, mode: str, rows: Iterable[Sequence[object]]) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open(mode, newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)
        except OSError as error:
            raise AutodiffError(f"Cannot write '{self._path}': {error.strerror}. Log elsewhere.") from error
