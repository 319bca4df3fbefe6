"""What `autodiff train` shows while it runs."""

from __future__ import annotations

import contextlib
import statistics
import sys
from collections.abc import Callable, Iterator

from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.runtime.checkpoints.history import History, Score
from onnx_autodiff.runtime.step.plan import Plan

_STEPS_AVERAGED = 20


@contextlib.contextmanager
def shown(console: Console, history: History, plan: Plan) -> Iterator[tuple[Callable[[], None], ...]]:
    """The callbacks for each step and each epoch. Only a terminal gets the bar."""
    if console.quiet or not sys.stderr.isatty():
        yield (lambda: None), lambda: _note_epoch(console, history, plan)
        return
    from rich import progress
    from rich.console import Console as Terminal

    columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), "{task.fields[loss]}"
    bar = progress.Progress(
        *columns, progress.TimeRemainingColumn(), "left", console=Terminal(stderr=True), transient=True
    )
    task = bar.add_task("Training", total=plan.steps, completed=history.steps, loss="")

    def on_step() -> None:
        loss = statistics.fmean(history.losses[-_STEPS_AVERAGED:])
        bar.update(task, completed=history.steps, loss=f"loss {loss:#.4g}")

    def on_epoch() -> None:
        bar.stop()
        _note_epoch(console, history, plan)
        bar.start()

    with bar:
        yield on_step, on_epoch


def described(score: Score) -> str:
    return f"loss {score.loss:#.4g}" + ("" if score.accuracy is None else f", accuracy {score.accuracy:.1%}")


def _note_epoch(console: Console, history: History, plan: Plan) -> None:
    epoch = history.epochs
    parts = [f"{epoch}/{plan.epochs}".rjust(2 * len(str(plan.epochs)) + 1)] if epoch else []
    parts += [f"loss {history.mean_loss(epoch):#.4g}".ljust(14)] if epoch else []
    parts += [f"validation {described(history.scores[epoch])}"] if epoch in history.scores else []
    if parts:
        console.note("Epoch" if epoch else "Before", "  ".join(parts).rstrip())
