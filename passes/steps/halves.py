"""Cuts a step in two for data parallelism: the gradients of one replica's batch, and the shared update."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graphs import defined, prune
from onnx_autodiff.compiler.manifest import KEY, Manifest
from onnx_autodiff.compiler.parts import append_model, extract
from onnx_autodiff.compiler.replicas import differing_values
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.job import Job


def split_step(job: Job) -> None:
    """Gradients and running statistics cross the cut. Those that can differ are reduced on the way."""
    if not job.options.replicated:
        return
    graph, manifest, data = job.model.graph, job.manifest, job.data_inputs
    statistics = [_propose(job, statistic) for statistic in job.statistics]
    values = {x.name: x for x in defined(graph)}
    gradients, summed = job.plan.gradients, job.plan.counts
    differing = differing_values(job.model, data)
    _list_crossing(job, gradients, statistics, differing)
    manifest.reduce |= dict.fromkeys(x.name or "" for x in summed)

    shared = [x for x in graph.inputs if x not in data]
    following = [values[name] for name in manifest.state.values()]
    job.update_model = extract(job.model, "update", [*gradients, *statistics, *summed, *shared], following)
    _require_equal_state(job.update_model, manifest, {x.name for x in differing})

    counts = [values[name] for name in (*manifest.reduce.values(), *manifest.totals) if name]
    sent = [declare(x, facts_of(x)) for x in dict.fromkeys([*counts, *gradients, *statistics, *summed])]
    graph.outputs[:] = [*graph.outputs[: -len(following)], *sent]
    prune(graph, job.named_tensors, must_run=lambda node: job.context.effects.of_node(node).side_effect)
    unread = {x for x in shared if not x.uses() and not x.is_graph_output()} - job.named_tensors
    graph.inputs[:] = [x for x in graph.inputs if x not in unread]


def _propose(job: Job, statistic: ir.Value) -> ir.Value:
    """One replica's next value of a statistic, apart from the state output that all will agree on."""
    name, op = job.manifest.state[statistic.name or ""], Builder(job.context)
    (output,) = (node for node in job.state[statistic].consumers() if node.outputs[0].name == name)
    local = op.copy(op.wrap(job.state[statistic])).value
    local.name = job.context.names.fresh(f"{statistic.name}_local")
    output.prepend(op.release())
    output.replace_input_with(0, local)
    return local


def _list_crossing(
    job: Job, gradients: list[ir.Value], statistics: list[ir.Value], differing: Collection[ir.Value]
) -> None:
    manifest = job.manifest
    assert job.examples is not None
    weights = dict.fromkeys(gradients, manifest.reduce[manifest.loss])
    for value, weight in (weights | dict.fromkeys(statistics, job.examples.name)).items():
        # The mean of equal tensors is any one of them, but their sum is not.
        if value in differing or weight is None:
            manifest.reduce[value.name or ""] = weight
        else:
            manifest.equal.append(value.name or "")
    if any(value in differing for value in statistics):
        job.context.warn(
            "BatchNormalization sees each replica's share alone, so the result depends on their number"
        )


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
