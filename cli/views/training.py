"""What training and evaluation show: before they start, while they run, and at their end."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.cli.views.sharing import advice, changes
from onnx_autodiff.cli.views.summary import note_choice
from onnx_autodiff.cli.views.verdict import announce
from onnx_autodiff.compiler.messages import counted, listing, quoted
from onnx_autodiff.passes.adapt.merging import MergeError
from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.checkpoints.history import History, Score
from onnx_autodiff.runtime.jobs.finetune import TrainingResult
from onnx_autodiff.runtime.jobs.observer import Observer, Outline
from onnx_autodiff.runtime.measure.metrics import FRACTIONS, METRICS
from onnx_autodiff.runtime.step.plan import Plan

_STEPS_AVERAGED = 20
_MOST_FILES = 4
_MOST_MERGE_ERROR = 0.5


class JobView(Observer):
    def __init__(self, console: Console) -> None:
        self._console, self.quiet = console, console.quiet

    def note(self, label: str, lines: Sequence[str]) -> None:
        self._console.note(label, *lines)

    def warn(self, message: str) -> None:
        self._console.warn(message)

    def progress(self, task: str) -> AbstractContextManager[Callable[[int, int], None]]:
        return self._console.progress(task)

    def checked(self, report: Report) -> None:
        announce(self._console, report)

    def planned(self, outline: Outline) -> None:
        console, compiled, plan = self._console, outline.compiled, outline.plan
        choice, held_out = compiled.choice, outline.held_out
        parameters = counted(sum(x.size or 0 for x in choice.wrt), "parameter")
        console.note(
            "Training",
            f"{counted(len(choice.wrt), 'tensor')}, {parameters}, with {compiled.options.optimizer}",
            *_rates(outline),
            f"{counted(plan.examples, 'example')} in batches of {plan.batch_size:,}: "
            f"{counted(plan.epochs, 'epoch')} of {counted(plan.steps_per_epoch, 'step')}"
            + (
                f"; {held_out.examples:,} held out" if held_out and held_out.name == outline.data.name else ""
            ),
        )
        note_choice(console, compiled)
        if shared := changes(choice.sharing) + advice(choice.tying_candidates, choice.aliases):
            console.note("Sharing", shared[0], *["`autodiff inspect` lists the rest"][: len(shared) - 1])
        if (fixed := outline.data.fixed_batch) not in (None, plan.batch_size):
            console.note("Batches", f"The model takes {fixed:,} at a time, so each is run in parts")
        if outline.ranks > 1:
            reduced = counted(len(compiled.manifest.reduce.keys() - {compiled.manifest.loss}), "tensor")
            console.note("Ranks", f"{outline.ranks} share each batch, and average {reduced}")

    @contextlib.contextmanager
    def training(
        self, history: History, plan: Plan
    ) -> Iterator[tuple[Callable[[], None], Callable[[], None]]]:
        with self._console.bar("Training") as show:

            def on_step() -> None:
                show(
                    history.steps,
                    plan.steps,
                    f"loss {statistics.fmean(history.losses[-_STEPS_AVERAGED:]):#.4g}",
                )

            yield on_step, lambda: self._note_epoch(history, plan)

    def finished(self, result: TrainingResult) -> None:
        console, scores = self._console, {score["epoch"]: score for score in result.validation}
        if result.skipped_updates:
            console.note("Updates", f"{result.updates:,} applied, {result.skipped_updates:,} skipped")
        if result.stopped_early:
            console.note("Stopped", f"after epoch {result.epochs:,}, out of --patience")
        if result.kept_epoch != result.epochs:
            console.note("Kept", f"epoch {result.kept_epoch:,}, the best")
        if 0 in scores and result.kept_epoch in scores:
            before, after = (_described(scores[epoch]) for epoch in (0, result.kept_epoch))
            console.note("Held out", f"before: {before}", f"after:  {after}")
        note_merge(console, result.merge_error)
        console.note("Wrote", listing(result.files, _MOST_FILES), colour="green")

    def _note_epoch(self, history: History, plan: Plan) -> None:
        epoch = history.epochs
        parts = [f"{epoch}/{plan.epochs}".rjust(2 * len(str(plan.epochs)) + 1)] if epoch else []
        parts += [f"loss {history.mean_loss(epoch):#.4g}".ljust(14)] if epoch else []
        parts += [f"validation {_described(history.scores[epoch])}"] if epoch in history.scores else []
        if parts:
            self._console.note("Epoch" if epoch else "Before", "  ".join(parts).rstrip())


def metric_text(name: str, value: float | None) -> str:
    return "undefined" if value is None else f"{value:.1%}" if name in FRACTIONS else f"{value:#.4g}"


def _described(score: Score) -> str:
    shown = [name for name in METRICS if score.get(name) is not None or name == "loss"]
    return ", ".join(f"{name} {metric_text(name, score[name])}" for name in shown)


def _rates(outline: Outline) -> list[str]:
    options, plan = outline.compiled.options, outline.plan
    parts = [f"lr={plan.peak_rate * options.head_lr_scale:.2g} for the new head"] * (
        options.head_lr_scale != 1
    )
    if plan.warmup:
        parts.append(f"a warm-up over {counted(plan.rising_updates, 'update')}")
    if plan.schedule != "constant":
        parts.append(f"a {plan.schedule} schedule")
    return [", ".join(parts)] if parts else []


def note_merge(console: Console, error: MergeError | None) -> None:
    if error is None:
        return
    if error.merged:
        console.note(
            "Merged",
            f"{counted(error.merged, 'adapter')} into integer weights. Rounding adds an error of "
            f"{error.of_weights:.2%} of the weights, or {error.of_adapters:.0%} of the adapters' change",
        )
    if error.of_adapters > _MOST_MERGE_ERROR:
        console.warn(
            f"Rounding blurs what the adapters learned: its error is {error.of_adapters:.0%} of their "
            "change. Evaluate the result, or leave --merge out."
        )
    if error.clipped:
        console.warn(
            f"The adapters of {quoted(error.clipped)} were trained behind a Relu that is folded into their "
            "layer, and now act before it. Evaluate the result, or use --quantized train."
        )
    if error.left:
        console.warn(f"The adapters of {quoted(error.left)} cannot be merged, and stay side branches.")
