"""Turns a compiled step and its data into a run that is ready to start."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.effects import Effects
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.graph.graphs import is_op, prune
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.passes.forward.batch_layout import BatchLayout
from onnx_autodiff.passes.forward.evaluation import build_evaluation
from onnx_autodiff.passes.replicate.counts_model import counting_model
from onnx_autodiff.passes.step.stateless_rng import use_stateless_rng
from onnx_autodiff.runtime.checkpoints.history import History
from onnx_autodiff.runtime.checkpoints.resume import Record
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.data.features import with_features
from onnx_autodiff.runtime.engine.ort import Session
from onnx_autodiff.runtime.engine.providers import CPU, Provider
from onnx_autodiff.runtime.measure.metrics import Meter, meter_for
from onnx_autodiff.runtime.measure.validation import Validator
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.cut_tables import WholeTables
from onnx_autodiff.runtime.step.parallel import DataParallelStepper
from onnx_autodiff.runtime.step.plan import Plan
from onnx_autodiff.runtime.step.prefetch import Prefetcher
from onnx_autodiff.runtime.step.stepper import Stepper
from onnx_autodiff.runtime.step.trainer import trainer_of
from onnx_autodiff.runtime.step.updates import LastWindow
from onnx_autodiff.runtime.train.fallbacks import Fallbacks
from onnx_autodiff.runtime.train.loop import Run

# Packing at each step costs about 5% of its time.
_WORTH_NOT_PACKING = 2**27
_SMALL_BYTES = 2**16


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
    threads: int | None
    provider: Provider
    ranks: Ranks
    fallbacks: Fallbacks = field(default_factory=Fallbacks)

    def run(
        self, compiled: Compiled, data: Dataset, plan: Plan, record: Record, warn: Callable[[str], None]
    ) -> Run:
        """Like `stepper`, this uses up `compiled.model`."""
        weights, last_window = [*compiled.manifest.applied, *compiled.statistics], LastWindow(compiled)
        stepper, history = self.stepper(compiled, data, plan, warn), History(plan.steps_per_epoch)
        whole = functools.partial(WholeTables, tables=compiled.shortcuts.tables, manifest=compiled.manifest)

        def close_window(rate: float) -> Mapping[str, Array]:
            return whole(last_window.applied(dict(stepper.trainer.state), rate))

        return Run(
            stepper, whole(stepper.trainer.state), history, self.ranks, record, weights, close_window, warn
        )

    def validator(
        self, compiled: Compiled, data: Dataset, batch_size: int, metrics: Sequence[str]
    ) -> Validator:
        """It measures loss and accuracy, and the further `metrics`."""
        source, weights = load_model(compiled.files[0]), compiled.manifest.state
        evaluation = build_evaluation(source, compiled.options, weights)
        meter = meter_for(evaluation, data) if metrics else Meter(data)
        evaluation.keep_scores(meter.reads_scores)
        session = self.session(evaluation.model)
        if (prefix := evaluation.prefix) is not None:
            data = with_features(data, self.session(prefix.model), prefix.passed)
        return Validator(session, evaluation.measures, data, batch_size, self.ranks, meter)

    def stepper(self, compiled: Compiled, data: Dataset, plan: Plan, warn: Callable[[str], None]) -> Stepper:
        """This uses up `compiled.model`, which keeps only the outputs that training reads."""
        manifest, keys = compiled.manifest, use_stateless_rng(compiled.model, warn)
        reader = Prefetcher(data, is_on=self.threads != 1)
        if compiled.update_model is None:
            _keep_outputs(compiled.model, {manifest.loss, *manifest.state.values()})
            return Stepper(trainer_of(compiled.model, self._watched), manifest, keys, data, plan, reader)
        trainer = trainer_of(compiled.update_model, self._watched)
        for name in manifest.state:  # They are always fed, and onnxruntime would keep a copy.
            compiled.model.graph.initializers.pop(name, None)
        counter = self.session(counting_model(compiled)) if manifest.totals else None
        _keep_outputs(compiled.model, {*manifest.reduce, *manifest.reduce.values(), *manifest.equal})
        gradients = self._watched(compiled.model)
        return DataParallelStepper(
            trainer, manifest, keys, data, plan, reader, self.ranks, gradients, counter
        )

    def session(self, model: ir.Model) -> Session:
        return Session(
            model, threads=self.threads or 0, provider=self.provider, prepack=not _packs_twice(model)
        )

    def _watched(self, model: ir.Model) -> Session:
        session = self.session(model)
        if self.provider.name != CPU:
            self.fallbacks.add(model, session)
        return session


def _keep_outputs(model: ir.Model, names: Collection[str | None]) -> None:
    """onnxruntime would still compute the others, such as a cache."""
    model.graph.outputs[:] = [value for value in model.graph.outputs if value.name in names]
    effects = Effects(model.functions)
    prune(model.graph, must_run=lambda node: effects.of_node(node).side_effect)


def _packs_twice(model: ir.Model) -> bool:
    """Whether many weights would be packed for two products. Integer kernels cannot do without packing."""
    frozen = {x: x.const_value for x in model.graph.initializers.values() if not x.is_graph_input()}
    sizes = {x: tensor.nbytes for x, tensor in frozen.items() if tensor is not None}
    twice = [x for x in sizes if sum(is_op(node, "Gemm", "MatMul") for node in x.consumers()) > 1]
    has_codes = any(x.dtype is not None and x.dtype.bitwidth <= 8 and sizes[x] > _SMALL_BYTES for x in sizes)
    return not has_codes and sum(map(sizes.__getitem__, twice)) > _WORTH_NOT_PACKING
