"""The training loop."""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.staging import STOP_SIGNALS, handling
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.passes.steps.draws import Keys
from onnx_autodiff.runtime.arrays import Arrays
from onnx_autodiff.runtime.data import Dataset
from onnx_autodiff.runtime.history import History, Log
from onnx_autodiff.runtime.report import quoted
from onnx_autodiff.runtime.resume import Checkpoints, Saved
from onnx_autodiff.runtime.schedule import Plan
from onnx_autodiff.runtime.session import RunError
from onnx_autodiff.runtime.trainer import Trainer
from onnx_autodiff.runtime.validation import Validator

CHECKPOINT_SECONDS = 300.0
_LOG_SECONDS = 1.0


class Diverged(AutodiffError):
    """The loss or the weights are no longer finite."""


@dataclass
class Run:
    trainer: Trainer
    manifest: Manifest
    keys: Keys
    data: Dataset
    plan: Plan
    history: History
    validator: Validator | None = None
    checkpoints: Checkpoints | None = None
    log: Log | None = None
    # The step that the checkpoint on disk has reached.
    saved_step: int | None = None
    _signals: list[int] = field(default_factory=list)
    _saved_at: float = field(default_factory=time.monotonic)
    _logged_at: float = field(default_factory=time.monotonic)

    def restore(self, saved: Saved) -> None:
        if differing := sorted(saved.state.keys() ^ self.trainer.state.keys()):
            raise AutodiffError(
                f"The checkpoint and this run disagree on whether {quoted(differing)} is state. "
                "`autodiff export` can still read its weights."
            )
        self.trainer.state.update(saved.state)
        self.history, self.saved_step = saved.history, saved.history.steps

    def rehearse(self) -> None:
        """Try the short batch now. A model may declare a free batch size, and still rely on one."""
        last = self.plan.steps_per_epoch - 1
        if last and len(self.plan.rows(last)) < self.plan.batch_size and self.history.steps < self.plan.steps:
            state = dict(self.trainer.state)
            self._loss_of(last)
            self.trainer.state.update(state)

    def fit(self, on_step: Callable[[], None], on_epoch: Callable[[], None]) -> int | None:
        """Train until the plan is done, or else until a signal, whose number is returned."""
        history, plan = self.history, self.plan
        # A signal only leaves a note, so that the run stops between two steps. nohup's choice stands.
        heeded = [n for n in STOP_SIGNALS if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
        with handling(lambda number, _: self._signals.append(number), heeded), contextlib.ExitStack() as end:
            end.callback(self._write_log)
            while True:
                if history.steps % plan.steps_per_epoch == 0:
                    self._close_epoch()
                    on_epoch()
                elif time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
                    self.save()
                if self._signals or history.steps >= plan.steps:
                    break
                if time.monotonic() - self._logged_at > _LOG_SECONDS:
                    self._write_log()
                self._step()
                on_step()
            if self._signals and self.saved_step != history.steps:
                self.save()
        return self._signals[0] if self._signals else None

    def weights_or_diverged(self) -> Arrays:
        """The whole state, if its weights are finite."""
        state = dict(self.trainer.state)
        if broken := [name for name in self.manifest.applied if not np.isfinite(state[name]).all()]:
            raise self._diverged(f"Step {self.history.steps:,} left {quoted(broken)} with NaN or infinity")
        return state

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if self.checkpoints is None:
            return
        state = self.weights_or_diverged()
        # Under a loss scale, accumulated gradients may overflow for a few steps and do no harm.
        if all(np.isfinite(array).all() for array in state.values()):
            self.checkpoints.save(state, self.history)
            self.saved_step = self.history.steps

    def _step(self) -> None:
        step = self.history.steps
        loss = self._loss_of(step)
        if not math.isfinite(loss):
            epoch = self.history.epochs + 1
            raise self._diverged(f"The loss is not finite ({loss}) at step {step + 1:,}, in epoch {epoch}")
        self.history.rates.append(self.plan.learning_rate(step))
        self.history.losses.append(loss)

    def _loss_of(self, step: int) -> float:
        rows = self.plan.rows(step)
        feeds = self.data.batch(rows) | self.keys.feeds(self.plan.seed, step)
        feeds[self.manifest.learning_rate] = np.array(self.plan.learning_rate(step), np.float32)
        try:
            return float(self.trainer.step(feeds)[self.manifest.loss].item())
        except RunError as error:
            shapes = ", ".join(f"'{name}' {list(feeds[name].shape)}" for name in self.data.columns)
            raise AutodiffError(
                f"The model cannot run the batch of step {step + 1:,} ({shapes}): {error}. "
                "Check the data's shapes, and whether the model needs a certain --batch-size."
            ) from error

    def _close_epoch(self) -> None:
        history = self.history
        is_new = self.saved_step != history.steps
        if self.validator is not None and history.epochs not in history.scores:
            score = self.validator.score(self.weights_or_diverged(), stopped=lambda: bool(self._signals))
            if score is not None:
                history.scores[history.epochs], is_new = score, True
        if history.steps and is_new:
            self.save()
        self._write_log()

    def _write_log(self) -> None:
        self._logged_at = time.monotonic()
        if self.log is not None:
            self.log.catch_up()

    def _diverged(self, finding: str) -> Diverged:
        kept = ""
        if self.checkpoints is not None and self.saved_step is not None:
            kept = f" The checkpoint in '{self.checkpoints.folder}' is kept, from step {self.saved_step:,}."
        return Diverged(
            f"{finding}. Lower the optimizer's lr, add --clip-norm or --warmup, or scale the data.{kept}"
        )
