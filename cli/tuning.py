"""`autodiff train`: all that can be wrong is looked at first, then it trains and writes the tuned model."""

from __future__ import annotations

import itertools
import math
import signal
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from onnx_autodiff.cli.console import Console
from onnx_autodiff.cli.epochs import described, shown
from onnx_autodiff.cli.export import write_tuned
from onnx_autodiff.cli.introduction import introduce, introduce_ranks
from onnx_autodiff.cli.tracing import run_traced
from onnx_autodiff.cli.train import Request, Stopped
from onnx_autodiff.cli.verdict import announce, require_pass
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import data_path, write_model
from onnx_autodiff.compiler.files.staging import handling, require_writable, staged
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.adapting.export import export_model
from onnx_autodiff.passes.job import Job
from onnx_autodiff.runtime.arrays import Arrays, array_files, read_arrays
from onnx_autodiff.runtime.check import check_files
from onnx_autodiff.runtime.checkpoint import FILE_NAME
from onnx_autodiff.runtime.data import Dataset, match_data
from onnx_autodiff.runtime.default_loss import default_loss
from onnx_autodiff.runtime.fit import Run
from onnx_autodiff.runtime.history import Log
from onnx_autodiff.runtime.launch import Launcher, choose_batch_size
from onnx_autodiff.runtime.microbatches import split_batch
from onnx_autodiff.runtime.plot import plot_history, require_plotting
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.report import Report, quoted
from onnx_autodiff.runtime.resume import Checkpoints, identify, prepare_folder
from onnx_autodiff.runtime.schedule import Plan
from onnx_autodiff.runtime.session import find_provider
from onnx_autodiff.training.update import Recipe


def tune(console: Console, request: Request, options: Options, ranks: Ranks) -> None:
    """With several ranks, the first alone checks, reads the checkpoint and writes."""
    Recipe.parse(str(options.optimizer))
    find_provider(request.provider)
    if request.plot is not None and ranks.is_first:
        require_plotting(request.plot)
    # SIGTERM would otherwise leave the scratch folder behind.
    with handling(lambda number, _: sys.exit(128 + number), [signal.SIGTERM]):
        tuning = _Tuning(console, request, replace(options, replicated=ranks.size > 1), ranks)
        with tempfile.TemporaryDirectory(prefix="autodiff-train-", ignore_cleanup_errors=True) as scratch:
            run = tuning.prepare(Path(scratch))
        tuning.train(run)
        if ranks.is_first:
            tuning.finish(run)


class _Tuning:
    def __init__(self, console: Console, request: Request, options: Options, ranks: Ranks) -> None:
        self.console, self.request, self.options, self.ranks = console, request, options, ranks
        self.warnings: list[str] = []
        self.report: Report | None = None
        self.identity: dict[str, Any] = {}
        source = load_model(request.model)
        self.model_files = source.files
        self.arrays = {
            path: read_arrays(path) for path in (request.data, request.validate) if path is not None
        }
        self.inputs = [*source.files, *(file for path in self.arrays for file in array_files(path))]
        if request.checkpoint is not None and ranks.is_first:
            prepare_folder(request.checkpoint, resume=request.resume)
        self._require_writable()
        if not (options.loss or options.of):
            loss = default_loss(request.data, self.arrays[request.data], source.model, options.new_head)
            console.note("Loss", f"{loss}, which the labels imply" if loss else "the model's scalar output")
            self.options = replace(options, loss=(loss,) if loss else ())

    def prepare(self, scratch: Path) -> Run:
        request, ranks, job = self.request, self.ranks, self._compiled()
        data = {path: match_data(path, arrays, job) for path, arrays in self.arrays.items()}
        self._warn(*(warning for dataset in data.values() for warning in dataset.warnings))
        plan = self._plan(data[request.data])
        self.identity = identify(self.model_files, self.options, plan)
        self._require_same_job(plan, data.values())
        folder = request.checkpoint if ranks.is_first else None
        checkpoints = Checkpoints(folder, self.identity, plan) if folder else None
        saved = ranks.first_of(checkpoints.load() if checkpoints and request.resume else None)
        self._warn(*introduce(self.console, request, job, plan, saved))
        shares = split_batch(plan.rows(0), ranks.size, data[request.data].fixed_batch)
        if ranks.size > 1:
            self._warn(*introduce_ranks(self.console, job, plan, ranks.size, len(shares)))
        if ranks.is_first and not request.no_check and (saved is None or saved.history.steps < plan.steps):
            self._check(job, data[request.data].batch(shares[0].rows), scratch)
        launcher = Launcher(scratch, request.threads or ranks.threads, request.provider, ranks)
        run = launcher.run(job, data[request.data], plan)
        self._warn(*job.warnings)
        run.checkpoints = checkpoints
        if request.validate is not None:
            run.validator = launcher.validator(job, data[request.validate], plan.batch_size)
        if saved is not None:
            run.restore(saved)
        run.rehearse()
        if ranks.is_first:
            export_model(load_model(request.model), self.options, dict(run.state))  # Better to fail now.
            run.log = Log(request.log, run.history) if request.log else None
        return run

    def train(self, run: Run) -> None:
        with shown(self.console, run.history, run.plan) as (on_step, on_epoch):
            number = run.fit(on_step, on_epoch)
        if number is None:
            return
        if run.checkpoints is None and run.history.steps and self.ranks.is_first:
            run.checkpoints = Checkpoints(self._spare_folder(), self.identity, run.plan)
            run.save()
        self.ranks.meet()  # The others wait, however long saving takes.
        message = f"Interrupted after step {run.history.steps:,} of {run.plan.steps:,}."
        if run.checkpoints is not None and run.saved_step is not None:
            message += f" To go on, run it again with --checkpoint '{run.checkpoints.folder}' --resume."
        raise Stopped(message, number)

    def finish(self, run: Run) -> None:
        request, history, state = self.request, run.history, run.weights_or_diverged()
        written = write_tuned(load_model(request.model), self.options, state, request.output, self.inputs)
        if request.plot is not None:
            with staged([request.plot], inputs=self.inputs) as drafts:
                plot_history(history, f"{request.model.name} on {request.data.name}", drafts[request.plot])
        written += [path for path in (request.log, request.plot) if path is not None]
        if 0 in history.scores and history.epochs in history.scores:
            before, after = (described(history.scores[epoch]) for epoch in (0, history.epochs))
            self.console.note("Held out", f"before: {before}", f"after:  {after}")
        self.console.note("Wrote", ", ".join(map(str, written)), colour="green")
        scores = [{"epoch": epoch} | asdict(score) for epoch, score in history.scores.items()]
        self.console.result(
            {
                "files": list(map(str, written)),
                "steps": history.steps,
                "epochs": history.epochs,
                "loss": history.mean_loss(history.epochs),
                "validation": [x if math.isfinite(x["loss"]) else x | {"loss": None} for x in scores],
                "warnings": self.warnings,
                "check": self.report and asdict(self.report),
            }
        )

    def _require_writable(self) -> None:
        request = self.request
        if not self.ranks.is_first:
            return
        if not request.output.name:
            raise AutodiffError(f"Cannot write '{request.output}': it is a folder. Name a file.")
        extras = request.log, request.plot, request.checkpoint and request.checkpoint / FILE_NAME
        require_writable([request.output, data_path(request.output), *filter(None, extras)], self.inputs)

    def _require_same_job(self, plan: Plan, datasets: Iterable[Dataset]) -> None:
        ours = self.identity | {"epochs": plan.epochs, "data": [data.fingerprint() for data in datasets]}
        theirs = self.ranks.first_of(ours)
        if differing := [key for key in theirs | ours if ours.get(key) != theirs.get(key)]:
            raise AutodiffError(
                f"This rank differs from rank 0 in {quoted(differing)}. "
                "Give every rank the same command, the same model and the whole of the data."
            )

    def _compiled(self) -> Job:
        job = run_traced(self.console, self.request.model, self.options, verbose=False, dump=None)
        if fed := [value.name for value in job.selection.wrt if not value.is_initializer()]:
            raise AutodiffError(
                f"'{fed[0]}' is an input, so a tuned model could not keep it. Take it out of --wrt, "
                "or compile the model with --optimizer and run it through Trainer."
            )
        self.inputs += job.source.files
        self._require_writable()  # Loss and gradient files are inputs too.
        return job

    def _plan(self, data: Dataset) -> Plan:
        request, options = self.request, self.options
        return Plan(
            data.examples,
            choose_batch_size(request.batch_size, data, self.ranks.size),
            request.epochs,
            request.seed,
            full_batches=data.fixed_batch is not None,
            peak_rate=Recipe.parse(str(options.optimizer)).settings["lr"],
            accumulate=options.accumulate,
            warmup=request.warmup,
            schedule=request.schedule,
        )

    def _check(self, job: Job, batch: Arrays, scratch: Path) -> None:
        path, *update = (
            write_model(model, scratch / f"checked-{number}.onnx", external=job.source.external)[0]
            for number, model in enumerate(job.models)
        )
        source = None if self.options.changes_outputs else self.request.model
        with self.console.progress("Checking") as advance:
            self.report = check_files(
                path, source=source, update=next(iter(update), None), inputs=batch, progress=advance
            )
        require_pass(self.report, strict=self.request.strict, consequence=" Nothing was trained.")
        announce(self.console, self.report)

    def _spare_folder(self) -> Path:
        """Where an interrupted run that has no --checkpoint is saved all the same."""
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        folders = (Path(f"{self.request.output}.checkpoint{suffix}") for suffix in suffixes)
        folder = next(folder for folder in folders if not folder.exists())
        prepare_folder(folder, resume=False)
        return folder

    def _warn(self, *messages: str) -> None:
        for message in messages:
            self.warnings.append(message)
            self.console.warn(message)
