"""The forward-only model that measures a run: dropout off, statistics frozen, and the state fed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.replicas import differing_values
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.adapting.modes import set_modes
from onnx_autodiff.passes.cleanup import clean_up
from onnx_autodiff.passes.growth import grow_backward
from onnx_autodiff.passes.job import Job, LossTerm
from onnx_autodiff.passes.kernels import fill_kernel_gaps
from onnx_autodiff.passes.pipeline import PASSES, run_passes
from onnx_autodiff.passes.steps.draws import Keys, key_draws
from onnx_autodiff.passes.steps.loss import attach_losses
from onnx_autodiff.passes.steps.optimizer import choose_objective
from onnx_autodiff.passes.steps.reductions import Reductions


class Term(NamedTuple):
    """One of the losses that are added up. Unless it is a sum or has a count, it is a mean over examples."""

    value: str
    # What a mean divides by.
    divisor: str | None
    is_sum: bool


@dataclass(frozen=True)
class Evaluation:
    """A model, and the names of its outputs. All are scalars."""

    model: ir.Model
    keys: Keys
    terms: list[Term]
    # For each loss over classes, its right predictions and its counted labels.
    accuracy: list[tuple[str, str]]


def forward_job(source: Source, options: Options) -> Job:
    """The model with its adapters, its facts and its loss, before anything is chosen or tuned."""
    job = Job(source, options)
    for _ in takewhile(lambda name: PASSES[name] is not attach_losses, run_passes(job)):
        pass
    return job


def build_evaluation(source: Source, options: Options, state: Collection[str]) -> Evaluation:
    """From a freshly loaded `source`, and the options and the state inputs of its training model."""
    job = Job(source, replace(options, replicated=False))
    terms: list[Term] = []
    accuracy: list[tuple[str, str]] = []
    for run in takewhile(lambda run: run is not grow_backward, PASSES.values()):
        if run is set_modes:  # Only now, so that merged statistics are split as they were for training.
            job.options = replace(job.options, dropout="off", batch_norm="frozen")
        run(job)
        if run is choose_objective:  # Later passes take apart the operators that show a loss's kind.
            terms, accuracy = _expose_measures(job)
    graph = job.model.graph
    graph.inputs.extend(
        [x for name, x in graph.initializers.items() if name in state and not x.is_graph_input()]
    )
    measures = {name for names in (*terms, *accuracy) for name in names[:2]}
    graph.outputs[:] = [value for value in graph.outputs if value.name in measures]
    fill_kernel_gaps(job)
    clean_up(job)
    return Evaluation(job.model, key_draws(job), terms, accuracy)


def _expose_measures(job: Job) -> tuple[list[Term], list[tuple[str, str]]]:
    graph = job.model.graph
    op = Builder(job.context, graph, prefix="evaluation")

    def exposed(value: ir.Value) -> str:
        copy = op.copy(op.wrap(value))
        graph.outputs.append(declare(copy.value, copy.facts))
        return str(copy.value.name)

    understood = [_understood(job, op, term) for term in job.loss_terms or [LossTerm(job.selection.of[0])]]
    terms = [Term(exposed(x.value), exposed(x.count) if x.count else None, x.is_sum) for x in understood]
    accuracy = [(exposed(right), exposed(counted)) for right, counted in job.accuracy]
    job.context.forget_analyses()
    return terms, accuracy


def _understood(job: Job, op: Builder, term: LossTerm) -> LossTerm:
    """A loss that is not built in may show its kind by its last operators."""
    if term.is_sum or term.count is not None:
        return term
    shapes = [facts_of(x).shape for x in job.data_inputs if not x.is_initializer()]
    batch = min((shape[0] for shape in shapes if shape), key=lambda size: isinstance(size, int), default=1)
    trained = job.context.activity.varied(job.model.graph, job.selection.wrt)
    reductions = Reductions(op, batch, differing_values(job.model, job.data_inputs), trained)
    if reductions.is_sum(term.value):
        return replace(term, is_sum=True)
    count = reductions.count(term.value)
    return term if count is None else replace(term, count=count.value)
