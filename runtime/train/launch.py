"""Turns a compiled step and its data into a run that is ready to start."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import write_model
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.passes.forward.batch_layout import BatchLayout
from onnx_autodiff.passes.forward.evaluation import build_evaluation
from onnx_autodiff.passes.replicate.counts_model import counting_model
from onnx_autodiff.passes.step.stateless_rng import use_stateless_rng
from onnx_autodiff.runtime.checkpoints.history import History
from onnx_autodiff.runtime.checkpoints.resume import Record
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.engine.ort import Session
from onnx_autodiff.runtime.measure.metrics import Meter, meter_for
from onnx_autodiff.runtime.measure.validation import Validator
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.parallel import DataParallelStepper
from onnx_autodiff.runtime.step.plan import Plan
from onnx_autodiff.runtime.step.stepper import Stepper
from onnx_autodiff.runtime.step.trainer import Trainer
from onnx_autodiff.runtime.step.updates import LastWindow
from onnx_autodiff.runtime.train.loop import Run


def needs_microbatches(batch_size: int, layout: BatchLayout, ranks: int) -> bool:
    """Whether a step gathers the gradients of several runs, and so needs a separate update model."""
    return ranks > 1 or layout.fixed_batch not in (None, batch_size)


def fills_last_batch(compiled: Compiled, batch_size: int, layout: BatchLayout, ranks: int) -> bool:
    """Micro-batches make up any batch exactly, but batch statistics need whole ones."""
    fixed = layout.fixed_batch
    if fixed is None or batch_size == fixed:
        return fixed is not None
    if compiled.statistics and (ranks == 1 or batch_size % fixed):
        raise AutodiffError(
            f"The model's batch size is fixed at {fixed}, so its BatchNormalization cannot take the "
            f"statistics of {batch_size} examples. Use --batch-norm frozen, or export the model with a "
            "dynamic batch axis."
        )
    return bool(compiled.statistics)


@dataclass(frozen=True)
class Launcher:
    # Models pass through files here, since one may be too large for a protobuf in memory.
    scratch: Path
    threads: int | None
    provider: str | None
    ranks: Ranks

    def run(
        self, compiled: Compiled, data: Dataset, plan: Plan, record: Record, warn: Callable[[str], None]
    ) -> Run:
        """Like `stepper`, this uses up `compiled.model`."""
        weights = [*compiled.manifest.applied, *compiled.statistics]
        close_window = LastWindow(compiled).applied
        stepper, history = self.stepper(compiled, data, plan, warn), History(plan.steps_per_epoch)
        return Run(stepper, history, self.ranks, record, weights, close_window, warn)

    def validator(
        self, compiled: Compiled, data: Dataset, batch_size: int, metrics: Sequence[str]
    ) -> Validator:
        """It measures loss and accuracy, and the further `metrics`."""
        source, weights = load_model(compiled.files[0]), compiled.manifest.state
        evaluation = build_evaluation(source, compiled.options, weights)
        meter = meter_for(evaluation, data) if metrics else Meter(data)
        evaluation.keep_scores(meter.reads_scores)
        session = self._session(compiled, evaluation.model, "evaluation")
        return Validator(session, evaluation.measures, data, batch_size, self.ranks, meter)

    def stepper(self, compiled: Compiled, data: Dataset, plan: Plan, warn: Callable[[str], None]) -> Stepper:
        """This uses up `compiled.model`, which keeps only the outputs that training reads."""
        manifest, keys = compiled.manifest, use_stateless_rng(compiled.model, warn)
        if compiled.update_model is None:
            _keep_outputs(compiled.model, {manifest.loss, *manifest.state.values()})
            return Stepper(self._trainer(compiled, compiled.model), manifest, keys, data, plan)
        trainer = self._trainer(compiled, compiled.update_model)
        for name in manifest.state:  # They are always fed, and onnxruntime would keep a copy.
            compiled.model.graph.initializers.pop(name, None)
        counter = self._session(compiled, counting_model(compiled), "counts") if manifest.totals else None
        _keep_outputs(compiled.model, {*manifest.reduce, *manifest.reduce.values(), *manifest.equal})
        gradients = self._session(compiled, compiled.model, "gradients")
        return DataParallelStepper(trainer, manifest, keys, data, plan, self.ranks, gradients, counter)

    def _trainer(self, compiled: Compiled, model: ir.Model) -> Trainer:
        return Trainer(self._written(compiled, model, "step"), threads=self.threads, provider=self.provider)

    def _session(self, compiled: Compiled, model: ir.Model, name: str) -> Session:
        return Session(
            self._written(compiled, model, name), threads=self.threads or 0, provider=self.provider
        )

    def _written(self, compiled: Compiled, model: ir.Model, name: str) -> Path:
        return write_model(model, self.scratch / f"{name}.onnx", external=compiled.external)[0]


def _keep_outputs(model: ir.Model, names: Collection[str | None]) -> None:
    model.graph.outputs[:] = [value for value in model.graph.outputs if value.name in names]
