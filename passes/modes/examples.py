"""For `--per-example`: puts the model for one example into a Scan over the batch, and takes it out again."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler import manifest as manifests
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import Builder, Dim, Expr
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import defined, prune, redirect
from onnx_autodiff.compiler.graph.op_sets import source_through
from onnx_autodiff.compiler.graph.ports import loop_body
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, unknown
from onnx_autodiff.passes.base.results import Examples, TrainingModel
from onnx_autodiff.passes.modes.directions import scan_slices
from onnx_autodiff.passes.modes.shapes import dependents

# On the Scan: a JSON list with the output that each of its stacks becomes.
_OUTPUTS = "autodiff.example_outputs"


def map_examples(training: TrainingModel, examples: Examples) -> TrainingModel:
    context, graph, manifest = training.context, training.model.graph, training.manifest
    axes = _axes_by_name(manifest, examples)
    prune(graph, training.kept, must_run=lambda node: context.effects.of_node(node).side_effect)
    inner = [x for x in graph.inputs if x.name in axes]
    leader = examples.declared[inner[0]] or ir.Shape([])
    batch = leader[axes[str(inner[0].name)]]
    batch = batch if isinstance(batch, ir.SymbolicDim) else ir.SymbolicDim("examples")
    op, count = Builder(context, graph, prefix="examples"), unknown(batch.value)
    outer = {x: _whole_batch(op, x, axes[str(x.name)], count) for x in inner}
    graph.inputs[:] = [outer[x].value if x in outer else x for x in graph.inputs]
    random = [y for node in graph if context.effects.of_node(node).random for y in node.outputs]
    # No forward value may take a size from a seed or a target.
    added = [whole.value for x, whole in outer.items() if context.is_generated(x)]
    found = {*dependents(context, graph, [*inner, *random, *added]), *(y.producer() for y in random)}
    nodes = [node for node in graph if node in found]
    varying, derivatives = {*inner, *(y for node in nodes for y in node.outputs)}, set(manifest.derivatives)
    order = list(graph.outputs)
    results = [y for y in dict.fromkeys(order) if y not in outer and (y in varying or y.name in derivatives)]
    names = [str(y.name) for y in results]
    graph.outputs.clear()
    graph.remove(nodes)

    def step(_: list[Expr], slices: list[Expr]) -> control_flow.Step:
        for x, part in zip(inner, slices, strict=True):
            one = part if part.rank == facts_of(x).rank else part.unsqueeze(axes[str(x.name)])
            redirect(x, op.known_as(one, facts_of(x)).value)
        op.graph.extend(nodes)
        return [], list(map(op.wrap, results))

    input_axes, length = [axes[str(x.name)] for x in inner], outer[inner[0]].shape[axes[str(inner[0].name)]]
    scanned = [
        whole if whole.op.size_of(whole.shape[axis]) == count else _by_example(whole, axis, length)
        for whole, axis in zip(outer.values(), input_axes, strict=True)
    ]
    stacks = scan_slices(op, scanned, step, input_axes)
    scan = stacks[0].value.producer()
    assert scan is not None
    scan.metadata_props[_OUTPUTS] = json.dumps(names)
    stopped = [x for x in training.kept if x in results and x.name in manifest.stopped]
    matrices = _matrix_axes(manifest, axes, {x.name: x for x in training.kept})
    for y, name, stack in zip(results, names, stacks, strict=True):
        joined = _joined(stack, axes[name]) if name in axes else _squeezed(stack, matrices.get(name, []))
        outer[y] = op.copy(joined)
        y.name, outer[y].value.name = context.names.fresh(f"{name}/example"), name
        declare(outer[y].value, joined.facts)
        if outer[y].value.shape is None:
            outer[y].value.shape = examples.declared.get(y)
    graph.outputs.extend(outer[y].value if y in outer else y for y in order)
    ports = {str(x.value.name): axes.get(str(x.value.name), 0) for x in outer.values()}
    kept = [x for x in training.kept if x not in outer or x in stopped]
    return replace(training, manifest=replace(manifest, per_example=True, example_axes=ports), kept=kept)


def _axes_by_name(manifest: Manifest, examples: Examples) -> dict[str, int]:
    """A seed, a gradient or a tangent has the examples where its tensor has them."""
    axes = dict(examples.axes)
    for ports in (
        manifest.seeds,
        manifest.gradients,
        manifest.tangents,
        manifest.output_tangents,
        manifest.hvps,
    ):
        axes |= {port: axes[name] for name, port in ports.items() if name in axes}
    return axes


def _matrix_axes(
    manifest: Manifest, axes: Mapping[str, int], tensors: Mapping[str | None, ir.Value]
) -> dict[str, list[int]]:
    """Return, for each Jacobian or Hessian, where its two tensors have their one example."""
    found = {}
    for y, row in (manifest.jacobians | manifest.hessians).items():
        for x, port in row.items():
            offsets = (y, 0), (x, facts_of(tensors[y]).rank or 0)
            found[port] = [axes[name] + offset for name, offset in offsets if name in axes]
    return found


def _whole_batch(op: Builder, x: ir.Value, axis: int, count: Size) -> Expr:
    facts = facts_of(x)
    if facts.shape is None:
        raise AutodiffError(f"--per-example needs the rank of '{x.name}'. Declare its shape in the model.")
    rows = count if facts.shape[axis] == 1 else unknown()
    whole = op.placeholder("batch", facts.without_axis(axis).with_axis(axis, rows))
    declare(whole.value, whole.facts).name = x.name
    return whole


def _by_example(whole: Expr, axis: int, count: Dim) -> Expr:
    """Split an axis on which an example may fill several rows, as that of flattened tokens."""
    shape = whole.shape
    return whole.reshape([*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :]])


def _joined(stack: Expr, axis: int) -> Expr:
    """Concatenate the stacked tensors along their `axis`."""
    op = stack.op
    if stack.facts.shape is None:
        sizes = op.Shape(stack)
        return stack.reshape(op.concat([sizes.slice(0, 0, 1) * sizes.slice(0, 1, 2), sizes.slice(0, 2)]))
    count, *shape = stack.shape
    return stack.move_axis(0, axis).reshape([*shape[:axis], count * shape[axis], *shape[axis + 1 :]])


def _squeezed(stack: Expr, axes: list[int]) -> Expr:
    return stack.squeeze(axis + 1 for axis in axes if stack.shape[axis + 1] == 1)


def one_example(model: ir.Model) -> None:
    """Turn a compiled `--per-example` model back into the one that its Scan runs, for a batch of one."""
    graph, manifest = model.graph, Manifest.from_metadata(model.metadata_props)
    scan = next((node for node in graph if _OUTPUTS in node.metadata_props), None)
    if scan is None:
        raise AutodiffError(
            "The manifest says per_example, and the model has no such Scan. Compile it again."
        )
    body, op = loop_body(scan), Builder(Context(model, Options()), prefix="example")
    for state in body.carried:
        redirect(state.current, state.initial)
    for whole, part in body.inputs:
        assert whole is not None
        if not whole.is_graph_input():
            redirect(part, source_through(whole, "Reshape"))
            continue
        axis = manifest.example_axes[str(whole.name)]
        whole.shape = ir.Shape([1 if i == axis else size for i, size in enumerate(whole.shape or ())])
        redirect(part, op.wrap(whole).squeeze(axis).value)
    results = dict(zip(json.loads(scan.metadata_props[_OUTPUTS]), (y for _, y in body.outputs), strict=True))
    outputs = [results.get(y.name, y) for y in graph.outputs]
    nodes = list(body.graph)
    body.graph.outputs.clear()
    body.graph.remove(nodes)
    scan.prepend([*op.release(), *nodes])
    graph.outputs[:] = outputs
    named = {*manifest.stopped, *manifest.seeds, *manifest.gradients, *manifest.tangents, *manifest.jacobians}
    named |= {*manifest.output_tangents, *(x for row in manifest.jacobians.values() for x in row)}
    named |= {entry["of"] for entry in manifest.losses.values()}
    prune(graph, [x for x in defined(graph) if x.name in named and x.name not in results])
    for name, y in results.items():
        y.name = name
    model.metadata_props[manifests.KEY] = replace(manifest, per_example=False, example_axes={}).to_json()
