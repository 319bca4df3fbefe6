"""The forward-only model that measures a run: dropout off, statistics frozen, and the state fed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.replicas import differing_values
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.base.results import LossTerm, Objective, Program, Selection, TrainingModel
from onnx_autodiff.passes.optimise.cleanup import clean_up
from onnx_autodiff.passes.replicate.loss_form import Reductions
from onnx_autodiff.passes.replicate.loss_weights import data_inputs
from onnx_autodiff.passes.runner import Runner
from onnx_autodiff.passes.stages import adapt, choose_objective, lower, normalise
from onnx_autodiff.passes.step.stateless_rng import Keys, use_stateless_rng
from onnx_autodiff.passes.targets.onnxruntime_kernels import fill_kernel_gaps
from onnx_autodiff.passes.targets.target import STOCK_RUNTIMES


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


def build_evaluation(source: Source, options: Options, state: Collection[str]) -> Evaluation:
    """From a freshly loaded `source`, and the options and the state inputs of its training model."""
    run, model, target = Runner(source), source.model, STOCK_RUNTIMES
    # With the training model's modes, so that merged statistics are split as they were there.
    adapted = run(adapt, model, options)
    inference = replace(options, replicated=False, dropout="off", batch_norm="frozen")
    program = run(normalise, model, inference, adapted, target.quirks)
    objective = run(choose_objective, program)
    # Lowering takes apart the operators that show a loss's kind.
    terms, accuracy = _expose_measures(program, objective)
    run(lower, program, objective)
    graph = model.graph
    graph.inputs.extend(
        [x for name, x in graph.initializers.items() if name in state and not x.is_graph_input()]
    )
    measures = {name for names in (*terms, *accuracy) for name in names[:2]}
    graph.outputs[:] = [value for value in graph.outputs if value.name in measures]
    forward = TrainingModel(program.context, Manifest(), objective.selection.tensors)
    run(fill_kernel_gaps, forward, target.kernel_gaps)
    run(clean_up, forward)
    return Evaluation(model, use_stateless_rng(model, warn=lambda _: None), terms, accuracy)


def _expose_measures(program: Program, objective: Objective) -> tuple[list[Term], list[tuple[str, str]]]:
    context = program.context
    graph = context.model.graph
    op = Builder(context, graph, prefix="evaluation")

    def exposed(value: ir.Value) -> str:
        copy = op.copy(op.wrap(value))
        graph.outputs.append(declare(copy.value, copy.facts))
        return str(copy.value.name)

    understood = [_understood(program, objective.selection, op, term) for term in objective.terms]
    terms = [Term(exposed(x.value), exposed(x.count) if x.count else None, x.is_sum) for x in understood]
    accuracy = [(exposed(right), exposed(counted)) for right, counted in objective.loss.accuracy]
    context.forget_analyses()
    return terms, accuracy


def _understood(program: Program, selection: Selection, op: Builder, term: LossTerm) -> LossTerm:
    """A loss that is not built in may show its kind by its last operators."""
    if term.is_sum or term.count is not None:
        return term
    context, data = program.context, data_inputs(program, selection)
    shapes = [facts_of(x).shape for x in data if not x.is_initializer()]
    batch = min((shape[0] for shape in shapes if shape), key=lambda size: isinstance(size, int), default=1)
    trained = context.activity.varied(context.model.graph, selection.wrt)
    reductions = Reductions(op, batch, differing_values(context.model, data), trained)
    if reductions.is_sum(term.value):
        return replace(term, is_sum=True)
    count = reductions.count(term.value)
    return term if count is None else replace(term, count=count.value)
