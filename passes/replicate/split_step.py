"""Splits a step for data parallel training: a gradient model, an all-reduce, and an update model."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.replicas import differing_values
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.build.extract import append_model, extract
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import defined, prune
from onnx_autodiff.compiler.manifest import KEY, Manifest
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.base.results import LossWeights, Objective, TrainingModel
from onnx_autodiff.passes.step.optimizer import AttachedUpdate


def split_step(
    training: TrainingModel,
    objective: Objective,
    update: AttachedUpdate,
    running: Mapping[ir.Value, ir.Value],
) -> TrainingModel:
    """Return `training` as a gradient model and an update model.

    Gradients and `running` statistics cross the cut. Those that can differ are reduced on the way.
    """
    if objective.loss_weights is None:
        return training
    model, graph, effects = training.model, training.model.graph, training.context.effects
    is_shared = {*objective.selection.wrt, *update.state, *running}
    shared = [x for x in graph.inputs if x in is_shared or x.name == training.manifest.learning_rate]
    statistics = [
        _local_statistic(training, statistic, following) for statistic, following in running.items()
    ]
    values = {x.name: x for x in defined(graph)}
    differing = differing_values(model, set(graph.inputs).difference(shared))
    manifest = _with_crossing(training.manifest, objective.loss_weights, update, statistics, differing)
    if any(value in differing for value in statistics):
        training.context.warn(
            "BatchNormalization sees each replica's shard alone, so the result depends on their number"
        )
    crossing = [*update.gradients, *statistics, *update.counts]
    following = [values[name] for name in manifest.state.values()]
    update_model = extract(model, "update", [*crossing, *shared], following)
    _require_equal_state(update_model, manifest, {x.name for x in differing})

    counts = [values[name] for name in (*manifest.reduce.values(), *manifest.totals) if name]
    sent = [declare(x, facts_of(x)) for x in dict.fromkeys([*counts, *crossing])]
    graph.outputs[:] = [*graph.outputs[: -len(following)], *sent]
    prune(graph, training.kept, must_run=lambda node: effects.of_node(node).side_effect)
    unread = {x for x in shared if not x.uses() and not x.is_graph_output()}.difference(training.kept)
    graph.inputs[:] = [x for x in graph.inputs if x not in unread]
    return replace(training, manifest=manifest, update_model=update_model)


def _local_statistic(training: TrainingModel, statistic: ir.Value, following: ir.Value) -> ir.Value:
    """Return one replica's next value of a statistic, apart from the state output that all will agree on."""
    name, op = training.manifest.state[statistic.name or ""], Builder(training.context)
    (output,) = (node for node in following.consumers() if node.outputs[0].name == name)
    local = op.copy(op.wrap(following)).value
    local.name = training.context.names.fresh(f"{statistic.name}_local")
    output.prepend(op.release())
    output.replace_input_with(0, local)
    return local


def _with_crossing(
    manifest: Manifest,
    weights: LossWeights,
    update: AttachedUpdate,
    statistics: list[ir.Value],
    differing: Collection[ir.Value],
) -> Manifest:
    """Return `manifest` with what the replicas exchange, and how."""
    of_loss = None if weights.weight is None else weights.weight.name
    reduce, equal = {manifest.loss: of_loss}, []
    crossing = dict.fromkeys(update.gradients, of_loss) | dict.fromkeys(statistics, weights.examples.name)
    for value, weight in crossing.items():
        # The mean of equal tensors is any one of them, but their sum is not.
        if value in differing or weight is None:
            reduce[value.name or ""] = weight
        else:
            equal.append(value.name or "")
    reduce |= dict.fromkeys(x.name or "" for x in update.counts)
    totals = {count.name or "": total.name or "" for count, total in weights.totals.items()}
    return replace(manifest, reduce=reduce, equal=equal, totals=totals)


def _require_equal_state(update: ir.Model, manifest: Manifest, differing: Collection[str | None]) -> None:
    unshared = [x for x in update.graph.inputs if x.name in differing and x.name not in manifest.reduce]
    found = differing_values(update, unshared)
    for name, output in zip(manifest.state, update.graph.outputs, strict=True):
        if output in found:
            raise AutodiffError(
                f"The next value of '{name}' could differ between replicas. "
                "Train in one process, without --update."
            )


def rejoin(gradients: ir.Model, update: ir.Model) -> ir.Model:
    """Append `update` to `gradients`, which becomes the whole step of a single replica."""
    manifest, graph = Manifest.from_metadata(gradients.metadata_props), gradients.graph
    if not manifest.reduce or Manifest.from_metadata(update.metadata_props) != manifest:
        raise AutodiffError("The gradient and update models are not of one compilation. Compile again.")
    if all(x.name != manifest.loss for x in graph.outputs):
        raise AutodiffError("This is the update model. Name the gradient model, and this one with --update.")
    following = append_model(gradients, update)
    sent = {*manifest.reduce, *manifest.reduce.values(), *manifest.equal, *manifest.totals} - {manifest.loss}
    graph.outputs[:] = [*(x for x in graph.outputs if x.name not in sent), *following]
    gradients.metadata_props[KEY] = replace(manifest, reduce={}, equal=[], totals={}).to_json()
    return gradients
