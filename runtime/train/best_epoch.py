"""Model selection and early stopping: `--keep`, `--metric` and `--patience`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnx_autodiff.runtime.checkpoints.history import History
from onnx_autodiff.runtime.checkpoints.resume import Snapshot
from onnx_autodiff.runtime.data.readers import Arrays


@dataclass
class EpochSelection:
    keeps_best: bool = False
    metric: str = "loss"
    patience: int | None = None
    # The weights of the best epoch, once training has gone beyond it.
    best: Snapshot | None = None
    # The first epoch whose weights can still be had.
    _since: int = 1

    def resume(self, history: History, saved: Snapshot | None, warn: Callable[[str], None]) -> None:
        if not self.keeps_best:
            return
        current, wanted = math.ceil(history.steps / history.steps_per_epoch), history.best_epoch(self.metric)
        if saved is not None and saved.epoch in history.scores and wanted in (saved.epoch, current):
            self.best = saved
        elif wanted not in (None, current):
            self._since = current
            warn(f"The checkpoint lacks the weights of its best epoch, {wanted}, so --keep best starts anew.")

    def remember(self, history: History, weights: Callable[[], Arrays]) -> None:
        """Call it before each step. It copies the weights as the run leaves its best epoch."""
        if self.keeps_best and _has_just_ended(history) and self.kept_epoch(history) == history.epochs > 0:
            self.best = Snapshot(history.epochs, weights())

    def is_out_of_patience(self, history: History) -> bool:
        if self.patience is None or not _has_just_ended(history):
            return False
        best = history.best_epoch(self.metric)
        return best is not None and history.epochs - best >= self.patience

    def kept_epoch(self, history: History) -> int:
        return (self.keeps_best and history.best_epoch(self.metric, self._since)) or history.epochs

    def kept(self, history: History, last: Arrays) -> Arrays:
        """Return the weights for TUNED, given those of the last epoch."""
        return last if self.best is None or self.kept_epoch(history) == history.epochs else self.best.weights

    def review(self, history: History) -> list[str]:
        """Return a warning if the kept epoch validates worse than the start."""
        losses = {epoch: math.nan if x["loss"] is None else x["loss"] for epoch, x in history.scores.items()}
        start, kept = min(losses, default=None), self.kept_epoch(history)
        if start is None or kept not in losses or losses[kept] <= losses[start] or math.isnan(losses[start]):
            return []
        first, last = (f"{losses[epoch]:.4g}" for epoch in (start, kept))
        if first == last:
            return []
        best = history.best_epoch("loss", since=0)
        advice = (
            "Lower the optimizer's lr"
            if best == start
            else f"It was best after epoch {best}. Add --keep best"
        )
        return [
            f"Validation ends worse than it began: its loss went from {first} to {last}. "
            f"{advice}, or check that the held-out data is like the rest."
        ]


def _has_just_ended(history: History) -> bool:
    return history.steps % history.steps_per_epoch == 0
