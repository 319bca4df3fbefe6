"""Sets a training run up. All that can be wrong is looked at here, before the first step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.files.atomic import require_writable
from onnx_autodiff.compiler.files.save import data_path
from onnx_autodiff.compiler.hub.destination import Destination
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.passes.adapt.export import export_model
from onnx_autodiff.passes.adapt.peft_files import peft_files
from onnx_autodiff.passes.base.compiled import Choice, Compiled
from onnx_autodiff.passes.forward.batch_layout import BatchLayout
from onnx_autodiff.passes.forward.program import resumed_options
from onnx_autodiff.runtime.check.check import check_compiled
from onnx_autodiff.runtime.check.provider import compare_with_cpu
from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.check.verdict import require_pass
from onnx_autodiff.runtime.checkpoints.file import FILE_NAME
from onnx_autodiff.runtime.checkpoints.folder import held_folder
from onnx_autodiff.runtime.checkpoints.history import Log
from onnx_autodiff.runtime.checkpoints.identity import Identity, adjustments, identify, with_plan
from onnx_autodiff.runtime.checkpoints.resume import Record, Saved, load_run
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.data.hidden_probabilities import correct_losses, with_logits
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.engine.providers import CPU, find_provider
from onnx_autodiff.runtime.jobs import run_warnings
from onnx_autodiff.runtime.jobs.compile import compile_file
from onnx_autodiff.runtime.jobs.export import Delivery
from onnx_autodiff.runtime.jobs.observer import Observer, Outline
from onnx_autodiff.runtime.jobs.requests import Training
from onnx_autodiff.runtime.jobs.shortcuts import Feeder
from onnx_autodiff.runtime.measure.metrics import metrics_of
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.microbatches import split_batch
from onnx_autodiff.runtime.step.mixing import mixing_warnings
from onnx_autodiff.runtime.step.plan import Plan
from onnx_autodiff.runtime.step.updates import migrate_state
from onnx_autodiff.runtime.tasks import rates
from onnx_autodiff.runtime.tasks.choice import open_task
from onnx_autodiff.runtime.train.best_epoch import EpochSelection
from onnx_autodiff.runtime.train.launch import Launcher, fills_last_batch, needs_microbatches
from onnx_autodiff.runtime.train.loop import Run
from onnx_autodiff.training.optimizers.update import Recipe


class Setup:
    """With several ranks, the first alone checks, reads the checkpoint and writes."""

    choice: Choice

    def __init__(
        self, request: Training, observer: Observer, ranks: Ranks, held: contextlib.ExitStack
    ) -> None:
        self.request, self._observer, self._ranks = request, observer, ranks
        self.warnings: list[str] = []
        self.report: Report | None = None
        has_file = request.validate is not None and not isinstance(request.validate, float)
        sources = [request.data, *[request.validate] * has_file]
        with observer.progress("Reading"):
            self.task = task = open_task(
                request.model, sources, request.options, request.reading, trains=True, quiet=observer.quiet
            )
        self.options, self.inputs = task.options, task.inputs
        self._warmup, self._schedule = 0.0, "constant"
        if task.rates is not None and not request.has_optimizer:
            self.options = task.rates.applied_to(task.options)
            self._warmup, self._schedule = rates.WARMUP, rates.SCHEDULE
        if task.job == "generate" and self.options.lora:
            self.options = replace(self.options, lora_spares_head=True)
        self.inputs += peft_files(self.options.adapter) if self.options.adapter else []
        destination = Destination.of(request.output, task.model.location, task.model.companions)
        self.delivery = Delivery(destination.recording(task.record), request.save_adapter, request.merge)
        if request.checkpoint is not None and ranks.is_first:
            held.enter_context(held_folder(request.checkpoint, resume=request.resume))
        self._require_writable()

    def run(self) -> Run:
        """Return the run, compiled, checked and restored from its checkpoint."""
        request, ranks, task = self.request, self._ranks, self.task
        layout = task.layout()
        self.options = replace(self.options, feeding=task.feeding(layout))
        identity = identify(task.model.files, self.options, augment=request.reading.augment)
        saved = self._saved_run(identity)
        batch_size = self._batch_size(layout, saved)
        compiled = self._compiled(replicated=needs_microbatches(batch_size, layout, ranks.size))
        data, held_out = self._datasets(compiled, layout)
        plan = self._plan(compiled, data, layout, batch_size)
        weights, fingerprint = list(compiled.manifest.applied), dict(data.fingerprint)
        record = Record(with_plan(identity, plan), plan.epochs, weights, fingerprint, labels=task.labels)
        record = replace(record, data_record=task.record.content if task.record else None)
        record = record.validated(held_out, saved)
        self._require_same_job(record, data, saved)
        metrics = self._metrics(compiled)

        shards = split_batch(plan.rows(0), ranks.size, data.fixed_batch)
        task.review_batches(len(shards[0].rows), held_out)
        provider = find_provider(request.provider, ranks.local_rank)
        launcher = Launcher(request.threads or ranks.threads, provider, ranks)
        feeder, changes = Feeder(compiled, launcher), list[str]()
        if any(entry.get("assumed_logits") for entry in compiled.manifest.losses.values()):
            losses, changes = correct_losses(compiled, feeder.batch(data, shards[0].rows))
            if not changes and task.job == "generate":  # Only now may tokens be skipped.
                losses = with_logits(compiled)
            if losses != compiled.options.loss:
                compiled = self._compiled(replicated=compiled.options.replicated, loss=losses)
                feeder = Feeder(compiled, launcher)
        self.choice = compiled.choice
        self._introduce(Outline(compiled, plan, data, held_out, ranks.size), saved, record)
        self.warn(
            *layout.warnings, *changes, *run_warnings.about_plan(compiled, plan, ranks.size, len(shards))
        )
        if ranks.is_first and not request.no_check and (saved is None or saved.steps < plan.steps):
            self._check(compiled, feeder.samples(data, shards[0].rows))
        if provider.name != CPU and not request.no_check:
            finding = compare_with_cpu(compiled, feeder.first_batch(data, shards[0].rows), provider)
            self._observer.note("Provider", [finding])
        self.warn(*compiled.warnings)

        data = feeder.fed(data)
        held_out = held_out and feeder.trimmed(held_out)
        del feeder  # With its sessions.
        run = launcher.run(compiled, data, plan, record, self.warn)
        if provider.name != CPU:
            self._observer.note("On CPU", launcher.fallbacks.lines())
        run.selection = EpochSelection(request.keep == "best", request.metric, request.patience)
        if held_out is not None:
            run.validator = launcher.validator(compiled, held_out, plan.batch_size, metrics)
        if saved is not None:
            run.restore(replace(saved, state=migrate_state(compiled.manifest, saved.state, run.state)))
        run.rehearse()
        if ranks.is_first:
            self.warn(*mixing_warnings(compiled, run.stepper))
            export_model(task.model.load(), self.options, run.state)  # Better to fail now.
            run.folder = request.checkpoint
            run.log = Log(request.log, run.history, metrics) if request.log else None
        return run

    def warn(self, *messages: str) -> None:
        for message in messages:
            self.warnings.append(message)
            self._observer.warn(message)

    def _require_writable(self) -> None:
        request = self.request
        if self._ranks.is_first:
            others = request.log, request.plot, request.checkpoint and request.checkpoint / FILE_NAME
            self.delivery.require_writable(self.options, self.inputs)
            file = self.delivery.destination.file
            targets = [file, data_path(file), *filter(None, others)]
            require_writable(targets, self.inputs, make_parents=True)

    def _saved_run(self, identity: Identity) -> Saved | None:
        """Return the run to resume, if there is one. It decides which weights are trained."""
        folder = self.request.checkpoint
        is_asked = self.request.resume and self._ranks.is_first
        if (saved := self._ranks.broadcast(load_run(folder) if folder and is_asked else None)) is None:
            if is_asked:
                self.warn(f"There is no checkpoint in '{folder}' yet, so this starts afresh.")
            return None
        saved.require_same_run(identity)
        weights = saved.record.weights or ()
        self.options = resumed_options(self.task.model.load(), self.options, saved.state, weights)
        return saved

    def _batch_size(self, layout: BatchLayout, saved: Saved | None) -> int:
        # Release 0.1.0 took a state's first axis for a fixed batch, so it had another default.
        earlier = saved.record.run.get("batch_size") if saved is not None and layout.axes else None
        return self.request.batch_size or earlier or layout.fixed_batch or self.task.batch_size

    def _compiled(self, **changes: Any) -> Compiled:
        compiled = compile_file(
            self.task.model.location.file, replace(self.options, **changes), self._observer
        )
        if fed := [x.name for x in compiled.choice.wrt if x.name not in compiled.model.graph.initializers]:
            raise AutodiffError(
                f"'{fed[0]}' is an input, so a tuned model could not keep it. Take it out of --wrt, "
                "or compile the model with --optimizer and run it through Trainer."
            )
        self.inputs += compiled.files
        self._require_writable()  # Loss and gradient files are inputs too.
        return compiled

    def _datasets(self, compiled: Compiled, layout: BatchLayout) -> tuple[Dataset, Dataset | None]:
        data, *others = datasets = self.task.datasets(compiled, layout)
        self.task.warnings += [warning for dataset in datasets for warning in dataset.warnings]
        self.task.note_filled(data)
        if isinstance(self.request.validate, float):
            return data.split(self.request.validate, self.request.seed)
        return data, next(iter(others), None)

    def _plan(self, compiled: Compiled, data: Dataset, layout: BatchLayout, batch_size: int) -> Plan:
        request, options = self.request, self.options
        return Plan(
            data.examples,
            batch_size,
            request.epochs,
            request.seed,
            full_batches=fills_last_batch(compiled, batch_size, layout, self._ranks.size),
            peak_rate=Recipe.parse(str(options.optimizer)).settings["lr"],
            accumulate=options.accumulate,
            warmup=self._warmup if request.warmup is None else float(request.warmup),
            schedule=request.schedule or self._schedule,
            lengths=data.lengths,
        )

    def _metrics(self, compiled: Compiled) -> list[str]:
        """Return what validation measures beside loss and accuracy. Arrays get only what `--metric` names."""
        asked, losses = self.request.metric, list(compiled.manifest.losses.values())
        further = metrics_of(losses) if len(compiled.options.loss) == 1 else []
        known = ["loss", *["accuracy"] * compiled.has_accuracy, *further]
        if asked not in known:
            raise UsageError(f"--metric is '{asked}', and this job measures {quoted(known)}.")
        return further if self.task.job != "arrays" or asked in further else []

    def _require_same_job(self, record: Record, data: Dataset, saved: Saved | None) -> None:
        """As the other ranks, and as the checkpoint."""
        request = self.request
        ours = record.run | {"epochs": record.epochs, "data": [record.data, record.validation]}
        ours |= {"metric": request.metric, "patience": request.patience}
        theirs = self._ranks.broadcast(ours)
        if differing := [key for key in theirs | ours if ours.get(key) != theirs.get(key)]:
            raise AutodiffError(
                f"This rank differs from rank 0 in {quoted(differing)}. "
                "Give every rank the same command, the same model and the whole of the data."
            )
        if saved is not None:
            saved.require_same_run(record.run)
            saved.require_same_data(data)

    def _introduce(self, outline: Outline, saved: Saved | None, record: Record) -> None:
        for label, lines in self.task.notes.items():
            self._observer.note(label, lines)
        self._observer.planned(outline)
        self.warn(*self.task.warnings)
        if saved is not None:
            lines = [f"after step {saved.steps:,} of {outline.plan.steps:,}"]
            lines += adjustments(saved.record.run, record.run)
            if saved.record.data is None:
                lines.append(
                    "The checkpoint has no fingerprint of its data, so only their number was compared"
                )
            self._observer.note("Resuming", lines)
            self.warn(*run_warnings.about_resuming(saved, record, outline.plan))

    def _check(self, compiled: Compiled, samples: Iterable[tuple[Arrays, Arrays]]) -> None:
        for batch, as_given in samples:
            with self._observer.progress("Checking") as advance:
                self.report = check_compiled(compiled, batch, as_given, advance)
            if self.report.status != "inconclusive":
                break
        assert self.report is not None
        require_pass(self.report, strict=self.request.strict, consequence=" Nothing was trained.")
        self._observer.checked(self.report)
