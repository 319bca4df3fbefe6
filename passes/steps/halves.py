"""Cuts a step in two for data parallelism: the gradients of one replica's batch, and the shared update."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler import manifest as manifests
from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.expr import INT64, prod
from onnx_autodiff.compiler.graphs import defined, is_op, operands, prune
from onnx_autodiff.compiler.parts import append_model, extract
from onnx_autodiff.compiler.replicas import differing_values
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.job import Job
from onnx_autodiff.passes.lower import substitute


def split_step(job: Job) -> None:
    """Only gradients and statistics that can differ cross the cut. The update model computes the others."""
    if not job.options.replicated:
        return
    graph, manifest = job.model.graph, job.manifest
    shared = {*manifest.state, manifest.learning_rate}
    data = [x for x in graph.inputs if x.name not in shared]
    values = {x.name: x for x in defined(graph)}
    reduced = _choose_reduced(job, values, differing_values(job.model, data))
    following = [values[name] for name in manifest.state.values()]
    given = [*reduced, *(x for x in graph.inputs if x.name in shared)]
    job.update_model = update = extract(job.model, "update", given, following)
    _require_equal_state(job, update, {x.name for x in data})

    counts = [values[name] for name in (*manifest.reduce.values(), *manifest.totals) if name]
    sent = [declare(x, facts_of(x)) for x in dict.fromkeys([*counts, *reduced])]
    graph.outputs[:] = [*graph.outputs[: -len(following)], *sent]
    applied = set(manifest.applied.values())
    job.pinned = [x for x in job.pinned if x.name not in applied]
    job.pinned += [x for x in defined(update.graph) if x.name in applied]
    prune(graph, job.named_tensors, must_run=lambda node: job.context.effects.of_node(node).side_effect)
    _drop_inputs(graph, [x for x in graph.inputs if x.name in shared and x not in job.named_tensors])


def _choose_reduced(
    job: Job, values: dict[str | None, ir.Value], differing: Collection[ir.Value]
) -> list[ir.Value]:
    manifest = job.manifest
    assert job.examples is not None
    weights = {values[name]: manifest.reduce[manifest.loss] for name in manifest.applied.values()}
    for now, following in job.state.items():
        producer = following.producer()
        if producer is not None and not producer.meta.get("update") and following in differing:
            # `expose_state` copied it, and the copy is to be made after the replicas have agreed.
            output, op = values[manifest.state[now.name or ""]].producer(), Builder(job.context)
            assert output is not None
            local = op.copy(op.wrap(following)).value
            local.name = job.context.names.fresh(f"{now.name}_local")
            output.prepend(op.release())
            output.replace_input_with(0, local)
            weights[local] = job.examples.name
    reduced = [x for x in weights if x in differing or x.name not in values]
    manifest.reduce |= {x.name or "": weights[x] for x in reduced}
    return reduced


def _require_equal_state(job: Job, update: ir.Model, data: Collection[str | None]) -> None:
    differing = differing_values(update, [x for x in update.graph.inputs if x.name in data])
    for name, output in zip(job.manifest.state, update.graph.outputs, strict=True):
        if output in differing:
            raise AutodiffError(
                f"The next value of '{name}' could differ between replicas, although its gradient is shared. "
                "Train in one process, without --update."
            )


def _drop_inputs(graph: ir.Graph, candidates: Sequence[ir.Value]) -> None:
    unused = {x for x in candidates if not x.uses() and not x.is_graph_output()}
    graph.inputs[:] = [x for x in graph.inputs if x not in unused]


def counting_model(job: Job) -> ir.Model:
    """Computes the counts whose totals the gradient model takes, if possible without the forward pass."""
    outputs = [x for x in job.model.graph.outputs if x.name in job.manifest.totals]
    model = extract(job.model, "counts", [], outputs)
    graph, op = model.graph, Builder(job.context, prefix="counts")
    for value in graph.inputs:
        op.offer_sizes(op.wrap(value))
    for node in [node for node in graph if is_op(node, "Shape", "Size")]:
        if (shape := op.offered_shape(facts_of(operands(node)[0]))) is not None:
            part = shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
            substitute(op, node, [op.pack(part) if is_op(node, "Shape") else op.tensor(prod(shape), INT64)])
    prune(graph)
    return extract(model, "only", [], list(graph.outputs))


def rejoin(gradients: ir.Model, update: ir.Model) -> ir.Model:
    """Append `update` to `gradients`, which becomes the whole step of a single replica."""
    manifest = manifests.Manifest.from_metadata(gradients.metadata_props)
    if not manifest.reduce or manifests.Manifest.from_metadata(update.metadata_props) != manifest:
        raise AutodiffError("The gradient and update models are not of one compilation. Compile again.")
    graph, following = gradients.graph, append_model(gradients, update)
    sent = {*manifest.reduce, *manifest.reduce.values(), *manifest.totals} - {manifest.loss}
    graph.outputs[:] = [*(x for x in graph.outputs if x.name not in sent), *following]
    gradients.metadata_props[manifests.KEY] = replace(manifest, reduce={}, totals={}).to_json()
    return gradients
