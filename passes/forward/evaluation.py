"""The forward-only model that measures a model: dropout off, statistics frozen, and the state fed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.replicas import differing_values
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.graph.graphs import all_nodes
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.base.results import (
    FrozenPrefix,
    LossTerm,
    Objective,
    Program,
    Selection,
    TrainingModel,
)
from onnx_autodiff.passes.objective.loss import attach_losses
from onnx_autodiff.passes.optimise.cleanup import clean_up
from onnx_autodiff.passes.replicate.loss_form import Reductions
from onnx_autodiff.passes.replicate.loss_weights import data_inputs
from onnx_autodiff.passes.runner import Runner
from onnx_autodiff.passes.specialise.frozen_prefix import split_frozen_prefix
from onnx_autodiff.passes.stages import adapt, choose_objective, lower, normalise
from onnx_autodiff.passes.step.stateless_rng import Keys, use_stateless_rng
from onnx_autodiff.passes.targets.onnxruntime_kernels import fill_kernel_gaps
from onnx_autodiff.passes.targets.target import target_for


class Term(NamedTuple):
    """One of the losses that are added up. Unless it is a sum or has a count, it is a mean over examples."""

    value: str
    # What a mean divides by.
    divisor: str | None
    is_sum: bool


@dataclass(frozen=True)
class Measures:
    """The names of an evaluation model's outputs, and its RNG keys."""

    keys: Keys
    terms: list[Term]
    # For each loss over classes, its right predictions and its counted labels.
    accuracy: list[tuple[str, str]]
    # What a lone built-in loss judges: log-probabilities, values or similarities. The others are scalars.
    scores: str | None


@dataclass(frozen=True)
class Evaluation:
    model: ir.Model
    measures: Measures
    # Only its `targets` and `losses`.
    manifest: Manifest
    data_inputs: list[ir.Value]
    loss_inputs: list[str]
    warnings: list[str]
    # Where the layers before the trained ones were split off.
    prefix: FrozenPrefix | None

    @property
    def scores(self) -> ir.Value | None:
        return next((x for x in self.model.graph.outputs if x.name == self.measures.scores), None)

    def keep_scores(self, wanted: bool) -> None:
        """They may be the model's largest tensor, so they stay an output only if they are `wanted`."""
        if not wanted and self.scores is not None:
            self.model.graph.outputs.remove(self.scores)


def build_evaluation(source: Source, options: Options, state: Collection[str] = ()) -> Evaluation:
    """Return the evaluation model of a freshly loaded `source`.

    `options` and `state` are those of its training model. Without state, it need not be differentiable.
    """
    run, model, target = Runner(source), source.model, target_for(options)
    # With the training model's modes, so that merged statistics are split as they were there.
    adapted = run(adapt, model, options)
    inference = replace(options, replicated=False, dropout="off", batch_norm="frozen", precision="float32")
    program = run(normalise, model, inference, adapted, target.quirks)
    about_modes = program.context.warnings  # The user did not ask for those.
    objective = run(
        choose_objective if state or not (options.loss or options.teacher) else _attach_losses_alone, program
    )
    # Lowering takes apart the operators that show a loss's kind.
    terms, accuracy, scores = _expose_measures(program, objective)
    if state:
        run(lower, program, objective)
    run(_write_out_sliding_caches, program)
    graph, loss = model.graph, objective.loss
    fed = [x for x in graph.inputs if x.name not in state]
    graph.inputs.extend(
        [x for name, x in graph.initializers.items() if name in state and not x.is_graph_input()]
    )
    measured = {scores, *(name for names in (*terms, *accuracy) for name in names[:2])}
    graph.outputs[:] = [value for value in graph.outputs if value.name in measured]
    forward = TrainingModel(program.context, Manifest(), objective.selection.tensors if state else [])
    prefix = None
    if options.feeding is not None and options.feeding.is_repeatable and not options.replicated:
        trained = [x for x in graph.inputs if x.name in state]
        prefix = run(split_frozen_prefix, program.context, trained, list(graph.outputs), loss.tensors)
    for rewrite in target.rewrites:
        run(rewrite, forward)
    run(fill_kernel_gaps, forward, target.kernel_gaps)
    run(clean_up, forward)
    return Evaluation(
        model,
        Measures(use_stateless_rng(model, warn=lambda _: None), terms, accuracy, scores),
        Manifest(targets=loss.targets, losses=loss.expectations),
        fed,
        [str(x.name) for x in fed if x in loss.tensors],
        [warning for warning in program.context.warnings if warning not in about_modes],
        prefix,
    )


def _write_out_sliding_caches(program: Program) -> None:
    """GroupQueryAttention's kernel for them takes neither an empty cache nor a padded batch."""
    for node in list(all_nodes(program.context.model)):
        if node.op_type == "GroupQueryAttention" and node.attributes.get_int("sliding_window_cache"):
            op = Builder(program.context)
            inputs = [None if x is None else op.wrap(x) for x in node.inputs]
            substitute(op, node, program.context.decompose(op, node, inputs) or [])


def _attach_losses_alone(program: Program) -> Objective:
    """Every float weight counts as trained, which only tells a custom loss's counts from its values."""
    loss, graph = attach_losses(program), program.context.model.graph
    weights = [x for x in graph.initializers.values() if x.dtype and x.dtype.is_floating_point()]
    return Objective(Selection(weights, [], [], {}, {}), loss, loss.name, (), None)


def _expose_measures(
    program: Program, objective: Objective
) -> tuple[list[Term], list[tuple[str, str]], str | None]:
    context = program.context
    if any(facts_of(term.value).rank for term in objective.loss.terms):
        raise UsageError(
            "reduction=none gives no scalar to report. --predictions has a row for each example."
        )
    graph = context.model.graph
    op = Builder(context, graph, prefix="evaluation")

    def exposed(value: ir.Value) -> str:
        copy = op.copy(op.wrap(value))
        graph.outputs.append(declare(copy.value, copy.facts))
        return str(copy.value.name)

    understood = [_understood(program, objective.selection, op, term) for term in objective.terms]
    terms = [Term(exposed(x.value), exposed(x.count) if x.count else None, x.is_sum) for x in understood]
    accuracy = [(exposed(right), exposed(counted)) for right, counted in objective.loss.accuracy]
    is_alone = len(objective.loss.scores) == len(context.options.loss) == 1
    scores = exposed(objective.loss.scores[0]) if is_alone else None
    context.forget_analyses()
    return terms, accuracy, scores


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
