"""Fine-tuning, from a model and its data to the tuned model."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import platform
import signal
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from onnx_autodiff.compiler.errors import AutodiffError, Stopped
from onnx_autodiff.compiler.files.atomic import handling, staged
from onnx_autodiff.passes.adapt.merging import MergeError
from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.checkpoints.file import FILE_NAME
from onnx_autodiff.runtime.checkpoints.history import Score
from onnx_autodiff.runtime.engine.providers import find_provider
from onnx_autodiff.runtime.jobs.evaluate import finite
from onnx_autodiff.runtime.jobs.observer import Observer
from onnx_autodiff.runtime.jobs.preparation import Setup
from onnx_autodiff.runtime.jobs.requests import Training
from onnx_autodiff.runtime.measure.plot import plot_history, require_plotting
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.updates import count_updates
from onnx_autodiff.runtime.train.loop import Diverged, Run
from onnx_autodiff.training.optimizers.update import Recipe


@dataclass(frozen=True)
class TrainingResult:
    files: list[str]
    # One for each step, resumed ones included.
    losses: list[float] = field(repr=False)
    steps: int
    epochs: int
    stopped_early: bool
    # The epoch whose weights were written.
    kept_epoch: int
    updates: int
    skipped_updates: int
    # The last epoch's mean.
    loss: float | None
    # For the start and for each epoch: `epoch`, `loss` and the job's metrics.
    validation: list[Score]
    labels: list[str] | None = field(repr=False)
    optimizer: str
    left_out: Mapping[str, str] = field(repr=False)
    doubtful: Mapping[str, str] = field(repr=False)
    warnings: list[str]
    check: Report | None = field(repr=False)
    merge_error: MergeError | None = field(repr=False)


def finetune(request: Training, observer: Observer, ranks: Ranks) -> TrainingResult | None:
    """Return what was done, on the first rank."""
    Recipe.parse(str(request.options.optimizer))
    find_provider(request.provider, ranks.local_rank)
    if request.plot is not None and ranks.is_first:
        require_plotting(request.plot)
    # SIGTERM would otherwise leave temporary files behind.
    with handling(lambda number, _: sys.exit(128 + number), [signal.SIGTERM]), contextlib.ExitStack() as held:
        setup = Setup(request, observer, ranks, held)
        run = setup.run()
        _release_memory()
        with _rescuing(run, setup), observer.training(run.history, run.plan) as (on_step, on_epoch):
            number = run.fit(on_step, on_epoch)
        if number is not None:
            way_on = _rescue(run, setup)
            ranks.barrier()  # The others wait, however long saving takes.
            raise Stopped(
                f"Interrupted after step {run.history.steps:,} of {run.plan.steps:,}.{way_on}", number
            )
        return _finish(run, setup) if ranks.is_first else None


def _release_memory() -> None:
    """The compiler's graphs are full of reference cycles, and glibc keeps what they took unless asked."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _finish(run: Run, setup: Setup) -> TrainingResult:
    run.retire()
    request, task, history, last = setup.request, setup.task, run.history, run.result()
    setup.warn(*run.review(last))
    with _rescuing(run, setup):
        weights = run.selection.kept(history, last)
        written = setup.delivery.write(setup.options, weights, task.labels, setup.inputs)
    if request.plot is not None:
        with staged([request.plot], inputs=setup.inputs, make_parents=True) as drafts:
            plot_history(
                history, f"{task.model.location.name} on {run.stepper.data.name}", drafts[request.plot]
            )
    updates, skipped = count_updates(run.stepper.manifest, last)
    return TrainingResult(
        files=[str(path) for path in (*written.files, request.log, request.plot) if path is not None],
        losses=history.losses,
        steps=history.steps,
        epochs=history.epochs,
        stopped_early=history.steps < run.plan.steps,
        kept_epoch=run.selection.kept_epoch(history),
        updates=updates,
        skipped_updates=skipped,
        loss=history.mean_loss(history.epochs),
        validation=[{"epoch": epoch, **finite(task.reported(x))} for epoch, x in history.scores.items()],
        labels=task.labels,
        optimizer=str(setup.options.optimizer),
        left_out=setup.choice.left_out,
        doubtful=setup.choice.doubtful,
        warnings=setup.warnings,
        check=setup.report,
        merge_error=written.merge_error,
    )


@contextlib.contextmanager
def _rescuing(run: Run, setup: Setup) -> Iterator[None]:
    """Whatever goes wrong, the work so far is saved, and the message says where."""
    try:
        yield
    except Diverged:
        raise
    except AutodiffError as error:
        raise AutodiffError(f"{error}{_rescue(run, setup)}") from error
    except BaseException:
        if way_on := _rescue(run, setup):
            setup.warn(way_on.strip())
        raise


def _rescue(run: Run, setup: Setup) -> str:
    """Save the run, and return how to go on, as a sentence to append."""
    run.rescue(setup.delivery.destination.path)
    if run.folder is not None and run.saved_step is not None and (run.folder / FILE_NAME).exists():
        return (
            f" The run is saved up to step {run.saved_step:,}. "
            f"To go on, run it again with --checkpoint '{run.folder}' --resume."
        )
    return " No checkpoint could be written." if run.history.steps and run.ranks.is_first else ""
