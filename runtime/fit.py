"""The training loop."""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.staging import STOP_SIGNALS, handling
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.arrays import Arrays
from onnx_autodiff.runtime.history import History, Log
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.report import quoted
from onnx_autodiff.runtime.resume import Checkpoints, Saved
from onnx_autodiff.runtime.schedule import Plan
from onnx_autodiff.runtime.stepper import Stepper
from onnx_autodiff.runtime.validation import Validator

CHECKPOINT_SECONDS = 300.0
_LOG_SECONDS = 1.0


class Diverged(AutodiffError):
    """The loss or the weights are no longer finite."""


@dataclass
class Run:
    """Every rank has one. Only the first is given checkpoints and a log."""

    stepper: Stepper
    history: History
    ranks: Ranks
    validator: Validator | None = None
    checkpoints: Checkpoints | None = None
    log: Log | None = None
    # The step that the checkpoint on disk has reached.
    saved_step: int | None = None
    _signals: list[int] = field(default_factory=list)
    _saved_at: float = field(default_factory=time.monotonic)
    _logged_at: float = field(default_factory=time.monotonic)

    @property
    def plan(self) -> Plan:
        return self.stepper.plan

    @property
    def state(self) -> MutableMapping[str, Array]:
        return self.stepper.trainer.state

    def restore(self, saved: Saved) -> None:
        if differing := sorted(saved.state.keys() ^ self.state.keys()):
            raise AutodiffError(
                f"The checkpoint and this run disagree on whether {quoted(differing)} is state. "
                "`autodiff export` can still read its weights."
            )
        self.state.update(saved.state)
        self.history, self.saved_step = saved.history, saved.history.steps

    def rehearse(self) -> None:
        """Try the short batch now. A model may declare a free batch size, and still rely on one."""
        last = self.plan.steps_per_epoch - 1
        if last and len(self.plan.rows(last)) < self.plan.batch_size and self.history.steps < self.plan.steps:
            state = dict(self.state)
            self.stepper.take(last)
            self.state.update(state)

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
                received = self.ranks.highest(self._signals[0] if self._signals else 0)
                if received or history.steps >= plan.steps:
                    break
                if time.monotonic() - self._logged_at > _LOG_SECONDS:
                    self._write_log()
                self._step()
                on_step()
            if received and self.saved_step != history.steps:
                self.save()
        return received or None

    def weights_or_diverged(self) -> Arrays:
        """The whole state, if its weights are finite."""
        state = dict(self.state)
        if broken := [name for name in self.stepper.manifest.applied if not np.isfinite(state[name]).all()]:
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
        loss = self.stepper.take(step)
        if not math.isfinite(loss):
            epoch = self.history.epochs + 1
            raise self._diverged(f"The loss is not finite ({loss}) at step {step + 1:,}, in epoch {epoch}")
        self.history.rates.append(self.plan.learning_rate(step))
        self.history.losses.append(loss)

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
