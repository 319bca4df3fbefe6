"""What a run has measured so far, and its log."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError

_COLUMNS = ("step", "epoch", "learning_rate", "loss", "validation_loss", "validation_accuracy")


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float | None = None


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

    def row(self, step: int) -> list[object]:
        """Steps count from 1."""
        epoch, within = divmod(step, self.steps_per_epoch)
        score = None if within else self.scores.get(epoch)
        measured = (None, None) if score is None else (score.loss, score.accuracy)
        numbers = self.rates[step - 1], self.losses[step - 1], *measured
        return [step, epoch + bool(within), *("" if x is None else str(np.float32(x)) for x in numbers)]


class Log:
    """A CSV file with one row a step. A resumed run writes it anew, so no row is lost or repeated."""

    def __init__(self, path: Path, history: History) -> None:
        self._path, self._history, self._rows = path, history, 0
        self._write("w", [_COLUMNS])

    def catch_up(self) -> None:
        self._write("a", map(self._history.row, range(self._rows + 1, self._history.steps + 1)))
        self._rows = self._history.steps

    def _write(self, mode: str, rows: Iterable[Sequence[object]]) -> None:
        try:
            with self._path.open(mode, newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)
        except OSError as error:
            raise AutodiffError(f"Cannot write '{self._path}': {error.strerror}. Log elsewhere.") from error
