"""`autodiff train`: all that can be wrong is looked at first, then it trains and writes the tuned model."""

from __future__ import annotations

import contextlib
import math
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from onnx_autodiff.cli.commands.export import write_tuned
from onnx_autodiff.cli.commands.train import Request, Stopped
from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.cli.views.epochs import described, shown
from onnx_autodiff.cli.views.introduction import introduce, introduce_ranks, introduce_resumption
from onnx_autodiff.cli.views.tracing import run_traced
from onnx_autodiff.cli.views.verdict import announce, require_pass
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.atomic import handling, require_writable, staged
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import data_path, write_model
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.adapt.export import export_model
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.passes.forward import resumed_options
from onnx_autodiff.passes.reporting.batch_layout import Layout, find_layout
from onnx_autodiff.runtime.check.check import check_files
from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.checkpoints.file import FILE_NAME
from onnx_autodiff.runtime.checkpoints.folder import held_folder
from onnx_autodiff.runtime.checkpoints.history import Log
from onnx_autodiff.runtime.checkpoints.identity import Identity, identify, with_plan
from onnx_autodiff.runtime.checkpoints.resume import Record, Saved, load_run
from onnx_autodiff.runtime.data.dataset import Dataset, match_data
from onnx_autodiff.runtime.data.default_loss import default_loss
from onnx_autodiff.runtime.data.hidden_probabilities import correct_losses
from onnx_autodiff.runtime.data.readers import Arrays, array_files, open_arrays
from onnx_autodiff.runtime.engine.ort import find_provider
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.microbatches import split_batch
from onnx_autodiff.runtime.step.mixing import mixing_warnings
from onnx_autodiff.runtime.step.plan import Plan
from onnx_autodiff.runtime.step.updates import count_updates, migrate_state
from onnx_autodiff.runtime.train.launch import (
    Launcher,
    choose_batch_size,
    fills_last_batch,
    needs_microbatches,
)
from onnx_autodiff.runtime.train.loop import Diverged, Run
from onnx_autodiff.runtime.train.plot import plot_history, require_plotting
from onnx_autodiff.training.optimizers.update import Recipe


def tune(console: Console, request: Request, options: Options, ranks: Ranks) -> None:
    """With several ranks, the first alone checks, reads the checkpoint and writes."""
    Recipe.parse(str(options.optimizer))
    find_provider(request.provider)
    if request.plot is not None and ranks.is_first:
        require_plotting(request.plot)
    # SIGTERM would otherwise leave the scratch folder behind.
    with handling(lambda number, _: sys.exit(128 + number), [signal.SIGTERM]), contextlib.ExitStack() as held:
        tuning = _Tuning(console, request, options, ranks, held)
        with tempfile.TemporaryDirectory(prefix="autodiff-train-", ignore_cleanup_errors=True) as scratch:
            run = tuning.prepare(Path(scratch))
        tuning.train(run)
        if ranks.is_first:
            tuning.finish(run)


class _Tuning:
    def __init__(
        self, console: Console, request: Request, options: Options, ranks: Ranks, held: contextlib.ExitStack
    ) -> None:
        self.console, self.request, self.options, self.ranks = console, request, options, ranks
        self.warnings: list[str] = []
        self.report: Report | None = None
        self.choice: dict[str, Any] = {}
        source = load_model(request.model)
        self.model_files = source.files
        self.arrays = {
            path: open_arrays(path) for path in (request.data, request.validate) if path is not None
        }
        self.inputs = [*source.files, *(file for path in self.arrays for file in array_files(path))]
        if request.checkpoint is not None and ranks.is_first:
            held.enter_context(held_folder(request.checkpoint, resume=request.resume))
        self._require_writable()
        if not (options.loss or options.of):
            loss = default_loss(request.data, self.arrays[request.data], source.model, options.new_head)
            console.note("Loss", f"{loss}, which the labels imply" if loss else "the model's scalar output")
            self.options = replace(options, loss=(loss,) if loss else ())

    def prepare(self, scratch: Path) -> Run:
        request, ranks = self.request, self.ranks
        shapes = {name: array.shape for name, array in self.arrays[request.data].items()}
        layout = find_layout(load_model(request.model), self.options, shapes)
        self._warn(*layout.warnings)
        identity = identify(self.model_files, self.options)
        saved = self._take_up(identity)
        if saved is not None and layout.axes and request.batch_size is None:
            # Release 0.1.0 took a state's first axis for a fixed batch, so it had another default.
            self.request = request = replace(request, batch_size=saved.record.run.get("batch_size"))
        batch_size = choose_batch_size(request.batch_size, layout)
        compiled = self._compiled(replicated=needs_microbatches(batch_size, layout, ranks.size))
        datasets = {path: match_data(path, arrays, compiled, layout) for path, arrays in self.arrays.items()}
        self._warn(*(warning for dataset in datasets.values() for warning in dataset.warnings))
        data, held_out = datasets[request.data], datasets[request.validate] if request.validate else None
        plan = self._plan(compiled, data, layout)
        record = Record(
            with_plan(identity, plan), plan.epochs, list(compiled.manifest.applied), data.fingerprint()
        )
        record = record.validated(held_out, saved)
        self._require_same_job(record, data, saved)

        parts = split_batch(plan.rows(0), ranks.size, data.fixed_batch)
        first = data.batch(parts[0].rows)
        losses, notes = correct_losses(compiled, first, scratch)
        if notes:
            self._warn(*notes)
            compiled = self._compiled(replicated=compiled.options.replicated, loss=losses)
        self.choice = {"left_out": compiled.choice.left_out, "doubtful": compiled.choice.doubtful}
        self._warn(*introduce(self.console, compiled, plan, data))
        if saved is not None:
            self._warn(*introduce_resumption(self.console, saved, record, plan))
        if ranks.size > 1:
            self._warn(*introduce_ranks(self.console, compiled, plan, ranks.size, len(parts)))
        if ranks.is_first and not request.no_check and (saved is None or saved.steps < plan.steps):
            self._check(compiled, first, scratch)
        self._warn(*compiled.warnings)

        launcher = Launcher(scratch, request.threads or ranks.threads, request.provider, ranks)
        run = launcher.run(compiled, data, plan, record, self._warn)
        if held_out is not None:
            run.validator = launcher.validator(compiled, held_out, plan.batch_size)
        if saved is not None:
            run.restore(replace(saved, state=migrate_state(compiled.manifest, saved.state, run.state)))
        run.rehearse()
        if ranks.is_first:
            self._warn(*mixing_warnings(compiled, run.stepper))
            export_model(load_model(request.model), self.options, dict(run.state))  # Better to fail now.
            run.folder = request.checkpoint
            run.log = Log(request.log, run.history) if request.log else None
        return run

    def train(self, run: Run) -> None:
        with self._rescuing(run), shown(self.console, run.history, run.plan) as (on_step, on_epoch):
            number = run.fit(on_step, on_epoch)
        if number is not None:
            way_on = self._rescue(run)
            self.ranks.barrier()  # The others wait, however long saving takes.
            raise Stopped(
                f"Interrupted after step {run.history.steps:,} of {run.plan.steps:,}.{way_on}", number
            )

    def finish(self, run: Run) -> None:
        request, history, state = self.request, run.history, run.result()
        self._warn(*run.review(state))
        with self._rescuing(run):
            written = write_tuned(load_model(request.model), self.options, state, request.output, self.inputs)
        applied, skipped = count_updates(run.stepper.manifest, state)
        if skipped:
            self.console.note("Updates", f"{applied:,} applied, {skipped:,} skipped")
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
                "updates": applied,
                "skipped_updates": skipped,
                "loss": history.mean_loss(history.epochs),
                "validation": [x if math.isfinite(x["loss"]) else x | {"loss": None} for x in scores],
                **self.choice,
                "warnings": self.warnings,
                "check": self.report and asdict(self.report),
            }
        )

    @contextlib.contextmanager
    def _rescuing(self, run: Run) -> Iterator[None]:
        """Whatever goes wrong, the work so far is saved, and the message says where."""
        try:
            yield
        except Diverged:
            raise
        except AutodiffError as error:
            raise AutodiffError(f"{error}{self._rescue(run)}") from error
        except BaseException:
            if way_on := self._rescue(run):
                self.console.warn(way_on.strip())
            raise

    def _rescue(self, run: Run) -> str:
        """Returns how to go on, as a sentence to append."""
        run.rescue(self.request.output)
        if run.folder is not None and run.saved_step is not None and (run.folder / FILE_NAME).exists():
            return (
                f" The run is saved up to step {run.saved_step:,}. "
                f"To go on, run it again with --checkpoint '{run.folder}' --resume."
            )
        return " No checkpoint could be written." if run.history.steps and self.ranks.is_first else ""

    def _take_up(self, identity: Identity) -> Saved | None:
        """The run to resume, if there is one. It decides which weights are trained."""
        folder = self.request.checkpoint
        is_asked = self.request.resume and self.ranks.is_first
        if (saved := self.ranks.broadcast(load_run(folder) if folder and is_asked else None)) is None:
            if is_asked:
                self._warn(f"There is no checkpoint in '{folder}' yet, so this starts afresh.")
            return None
        saved.require_same_run(identity)
        self.options = resumed_options(
            load_model(self.request.model), self.options, saved.state, saved.record.weights or ()
        )
        return saved

    def _require_writable(self) -> None:
        request = self.request
        if not self.ranks.is_first:
            return
        if not request.output.name:
            raise AutodiffError(f"Cannot write '{request.output}': it is a folder. Name a file.")
        extras = request.log, request.plot, request.checkpoint and request.checkpoint / FILE_NAME
        require_writable([request.output, data_path(request.output), *filter(None, extras)], self.inputs)

    def _require_same_job(self, record: Record, data: Dataset, saved: Saved | None) -> None:
        """As the other ranks, and as the checkpoint."""
        ours = record.run | {"epochs": record.epochs, "data": [record.data, record.validation]}
        theirs = self.ranks.broadcast(ours)
        if differing := [key for key in theirs | ours if ours.get(key) != theirs.get(key)]:
            raise AutodiffError(
                f"This rank differs from rank 0 in {quoted(differing)}. "
                "Give every rank the same command, the same model and the whole of the data."
            )
        if saved is not None:
            saved.require_same_run(record.run)
            saved.require_same_data(self.request.data, data)

    def _compiled(self, **changes: Any) -> Compiled:
        options = replace(self.options, **changes)
        compiled = run_traced(self.console, self.request.model, options, verbose=False, dump=None)
        if fed := [x.name for x in compiled.choice.wrt if x.name not in compiled.model.graph.initializers]:
            raise AutodiffError(
                f"'{fed[0]}' is an input, so a tuned model could not keep it. Take it out of --wrt, "
                "or compile the model with --optimizer and run it through Trainer."
            )
        self.inputs += compiled.files
        self._require_writable()  # Loss and gradient files are inputs too.
        return compiled

    def _plan(self, compiled: Compiled, data: Dataset, layout: Layout) -> Plan:
        request, options = self.request, self.options
        batch_size = choose_batch_size(request.batch_size, layout)
        return Plan(
            data.examples,
            batch_size,
            request.epochs,
            request.seed,
            full_batches=fills_last_batch(compiled, batch_size, layout, self.ranks.size),
            peak_rate=Recipe.parse(str(options.optimizer)).settings["lr"],
            accumulate=options.accumulate,
            warmup=request.warmup,
            schedule=request.schedule,
        )

    def _check(self, compiled: Compiled, batch: Arrays, scratch: Path) -> None:
        path, *update = (
            write_model(model, scratch / f"checked-{number}.onnx", external=compiled.external)[0]
            for number, model in enumerate(compiled.models)
        )
        source = None if self.options.changes_outputs else self.request.model
        with self.console.progress("Checking") as advance:
            self.report = check_files(
                path, source=source, update=next(iter(update), None), inputs=batch, progress=advance
            )
        require_pass(self.report, strict=self.request.strict, consequence=" Nothing was trained.")
        announce(self.console, self.report)

    def _warn(self, *messages: str) -> None:
        for message in messages:
            self.warnings.append(message)
            self.console.warn(message)
