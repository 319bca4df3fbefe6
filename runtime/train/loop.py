"""The training loop."""

from __future__ import annotations

import contextlib
import itertools
import math
import signal
import time
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.atomic import STOP_SIGNALS, handling
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.checkpoints.file import FILE_NAME
from onnx_autodiff.runtime.checkpoints.folder import spare_folders
from onnx_autodiff.runtime.checkpoints.history import History, Log, Score
from onnx_autodiff.runtime.checkpoints.resume import Record, Saved, save_run
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.data.stored import FileChanged
from onnx_autodiff.runtime.measure.validation import Validator
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.plan import Plan
from onnx_autodiff.runtime.step.stepper import Stepper
from onnx_autodiff.runtime.step.trainer import retire
from onnx_autodiff.runtime.step.updates import review_updates
from onnx_autodiff.runtime.train.best_epoch import EpochSelection

CHECKPOINT_SECONDS = 300.0
_LOG_SECONDS = 1.0


class Diverged(AutodiffError):
    """The loss or the weights are no longer finite."""


@dataclass
class Run:
    """Every rank has one. Only the first is given a checkpoint folder and a log."""

    stepper: Stepper
    # The trainer's, with whole embedding tables.
    state: MutableMapping[str, Array]
    history: History
    ranks: Ranks
    record: Record
    # The state that TUNED gets: the trained weights and the running statistics.
    weights: list[str]
    # From a learning rate, the state with its open accumulation window applied.
    close_window: Callable[[float], Mapping[str, Array]]
    warn: Callable[[str], None]
    validator: Validator | None = None
    selection: EpochSelection = field(default_factory=EpochSelection)
    folder: Path | None = None
    log: Log | None = None
    # The step that the checkpoint on disk has reached.
    saved_step: int | None = None
    # A step that fails may leave the state half updated.
    _is_sound: bool = True
    _has_warned: bool = False
    _signals: list[int] = field(default_factory=list)
    _saved_at: float = field(default_factory=time.monotonic)
    _logged_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self._untrained = self._checksums(self.state)

    @property
    def plan(self) -> Plan:
        return self.stepper.plan

    def restore(self, saved: Saved) -> None:
        if differing := sorted(saved.state.keys() ^ self.state.keys()):
            raise AutodiffError(
                f"The checkpoint and this run disagree on whether {quoted(differing)} is state. "
                "`autodiff export` can still read its weights."
            )
        self.state.update(saved.state)
        self.history = History(self.plan.steps_per_epoch, saved.rates, saved.losses, saved.scores)
        self.saved_step = saved.steps
        if saved.record.validation not in (None, self.record.validation):
            self.history.scores = {}
            self.warn("The checkpoint was validated on other data, so its earlier scores are left out.")
        elif self._ends_within_a_window:
            self.history.scores = self._scores_before_the_end()
        self.selection.resume(self.history, saved.best, self.warn)

    def rehearse(self) -> None:
        """Try the short batch now. A model may declare a free batch size, and still rely on one."""
        last = self.plan.steps_per_epoch - 1
        if last and len(self.plan.rows(last)) < self.plan.batch_size and self.history.steps < self.plan.steps:
            state = dict(self.stepper.trainer.state)
            self.stepper.take(last)
            self.stepper.trainer.state.update(state)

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
                received = self.ranks.all_max(self._signals[0] if self._signals else 0)
                if received or history.steps >= plan.steps or self.selection.is_out_of_patience(history):
                    break
                if self.ranks.is_first:
                    self.selection.remember(history, self._current_weights)
                if time.monotonic() - self._logged_at > _LOG_SECONDS:
                    self._write_log()
                self._step()
                on_step()
        return received or None

    def result(self) -> Arrays:
        """Return the weights and the counters of updates. At the end, a last, short window is applied."""
        state: Mapping[str, Array] = self.state
        if self._ends_within_a_window:
            state = self.close_window(self.plan.learning_rate(self.history.steps - 1))
        self._examine(state)
        return {
            name: state[name]
            for name in (*self.weights, *self.stepper.manifest.update["scalars"].values())
            if name in state
        }

    def retire(self) -> None:
        """Free the sessions. The state stays, for a checkpoint if the export fails."""
        retire(self.stepper.trainer)
        self.validator = None

    def review(self, result: Arrays) -> list[str]:
        """Return warnings about a finished run. It is an error if no update was applied."""
        warnings = review_updates(self.stepper.manifest, result)
        if self._checksums(result) == self._untrained:
            warnings.append(
                "No weight has changed. The gradients are zero, or the steps too small for the weights' "
                "type: check the labels, and the optimizer's lr."
            )
        return warnings + self.selection.review(self.history)

    def save(self) -> None:
        self._saved_at = time.monotonic()
        if self.folder is not None:
            self._save_in(self.folder)

    def rescue(self, output: Path) -> None:
        """Save what has been done, in a spare folder if need be. `folder` and `saved_step` then say where."""
        if not (self.history.steps and self._is_sound and self.ranks.is_first):
            return
        if self.folder and self.saved_step == self.history.steps and (self.folder / FILE_NAME).exists():
            return
        for folder in itertools.chain(filter(None, [self.folder]), spare_folders(output)):
            with contextlib.suppress(AutodiffError):
                self._save_in(folder)
                return
            if folder != self.folder:
                with contextlib.suppress(OSError):
                    folder.rmdir()

    @property
    def _ends_within_a_window(self) -> bool:
        return self.history.steps >= self.plan.steps and self.history.steps % self.plan.accumulate != 0

    def _current_weights(self) -> Arrays:
        return {name: self.state[name] for name in self.weights}

    def _checksums(self, state: Mapping[str, Array]) -> list[int]:
        return [zlib.crc32(state[name].tobytes()) for name in self.stepper.manifest.applied]

    def _scores_before_the_end(self) -> dict[int, Score]:
        steps, history = self.history.steps, self.history
        return {epoch: x for epoch, x in history.scores.items() if epoch * history.steps_per_epoch < steps}

    def _save_in(self, folder: Path) -> None:
        history, state = self.history, dict(self.state)
        self._examine(state)
        if self._ends_within_a_window:  # The last score is that of other weights than the checkpoint's.
            history = replace(history, scores=self._scores_before_the_end())
        save_run(folder, self.record, state, history, self.selection.best)
        self.folder, self.saved_step = folder, history.steps

    def _examine(self, state: Mapping[str, Array]) -> None:
        """Raises where the weights are spoilt, or will be by the next update."""
        roles = self.stepper.manifest.update
        sums = {
            x
            for slots in roles["slots"].values()
            for role, x in slots.items()
            if role.startswith("accumulated")
        }
        # Under a loss scale, accumulated gradients may overflow. That only skips an update.
        harmless = sums if "loss_scale" in roles["scalars"] else ()
        odd = [name for name, x in state.items() if name not in harmless and not np.isfinite(x).all()]
        fatal = [name for name in odd if name in self.weights] or [
            name for name in odd if name in sums or np.isnan(state[name]).any()
        ]
        if fatal:
            raise self._diverged(f"Step {self.history.steps:,} left {quoted(fatal)} with NaN or infinity")
        if odd and not self._has_warned:
            self._has_warned = True
            self.warn(
                f"By step {self.history.steps:,}, a huge gradient has made the optimizer's {quoted(odd)} "
                "infinite, so some weights have stopped learning. Look for outliers in the data, "
                "or start again with --clip-norm."
            )

    def _step(self) -> None:
        step = self.history.steps
        try:
            loss = self.stepper.take(step)
        except BaseException as error:
            self._is_sound = isinstance(error, FileChanged)
            raise
        if not math.isfinite(loss):
            epoch = self.history.epochs + 1
            finding = f"The loss is not finite ({loss}) at step {step + 1:,}, in epoch {epoch}"
            raise self._diverged(finding, is_saved=self.saved_step == step)
        self.history.rates.append(self.plan.learning_rate(step))
        self.history.losses.append(loss)

    def _close_epoch(self) -> None:
        history = self.history
        is_new = self.saved_step != history.steps
        if self.validator is not None and history.epochs not in history.scores:
            score = self.validator.score(self.result(), stopped=lambda: bool(self._signals))
            if score is not None:
                history.scores[history.epochs], is_new = score, True
        if history.steps and is_new:
            self.save()
        self._write_log()

    def _write_log(self) -> None:
        self._logged_at = time.monotonic()
        if self.log is not None:
            self.log.catch_up()

    def _diverged(self, finding: str, *, is_saved: bool = False) -> Diverged:
        """`is_saved` says that the checkpoint has the very weights that failed, so no rate could help."""
        self._is_sound = False
        if self.stepper.manifest.mixed_precision:
            finding += ". Under --precision float16, products overflow from 65,504 on"
        if self.folder is None or self.saved_step is None:
            return Diverged(
                f"{finding}. Lower the optimizer's lr, add --clip-norm or --warmup, or scale the data."
            )
        advice = (
            "Its weights give that loss, so --resume would too. Start again in another folder with a lower "
            "lr or --clip-norm, or scale the data."
            if is_saved
            else "Go on from it with --resume and a lower lr or --clip-norm, or scale the data and restart."
        )
        return Diverged(
            f"{finding}. The checkpoint in '{self.folder}' is kept, from step {self.saved_step:,}. {advice}"
        )
