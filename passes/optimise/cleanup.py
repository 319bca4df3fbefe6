"""Removes the scaffolding that earlier passes left: copies, dead nodes, unused outputs and stale shapes."""

from __future__ import annotations

from collections.abc import Collection

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.control_flow import declare_numbers
from onnx_autodiff.compiler.graph.functions import callees_first, calls_in
from onnx_autodiff.compiler.graph.graphs import (
    all_graphs,
    is_op,
    nested,
    prune,
    redirect,
    remove_all,
    subgraphs,
)
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.onnx_inference import schema_of
from onnx_autodiff.passes.base.results import TrainingModel

_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional


def clean_up(training: TrainingModel) -> None:
    context, pinned = training.context, set(training.kept)
    for model in training.models:
        for graph in reversed(list(all_graphs(model))):
            prune(graph, pinned, must_run=lambda node: context.effects.of_node(node).side_effect)
            _remove_copies(context, graph, pinned)
            for node in graph:
                _tidy_outputs(context, node)
                _redeclare_ports(context, node)
        _remove_unused_initializers(model.graph, pinned)
        RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
        _complete_functions(context, model)


def _remove_copies(context: Context, graph: ir.Graph, pinned: Collection[ir.Value]) -> None:
    """Remove the Identity nodes that the compiler added, except where a port needs a value of its own."""
    fixed = {*graph.outputs, *pinned}
    moved: dict[ir.Value, ir.Value] = {}
    copies = []

    def has_to_stay(value: ir.Value) -> bool:
        return value in fixed or not context.is_generated(value)

    for node in graph:
        if not is_op(node, "Identity") or (original := node.inputs[0]) is None:
            continue
        copy = node.outputs[0]
        if has_to_stay(copy):
            if has_to_stay(original) or original.producer() is None or original.graph is not graph:
                continue
            original.name, original.type, original.shape = copy.name, copy.type, copy.shape
            original.metadata_props.update(copy.metadata_props)
            fixed.add(original)
            moved[copy] = original
        redirect(copy, original)
        copies.append(node)
    remove_all(graph, copies)
    graph.outputs[:] = [moved.get(value, value) for value in graph.outputs]


def _tidy_outputs(context: Context, node: ir.Node) -> None:
    """Drop optional outputs that a rule asked for in vain, and declare no shape that is not proven."""
    schema = schema_of(node.domain, node.op_type, context.model.opset_imports.get(node.domain, 1))
    optional = [formal.option == _OPTIONAL for formal in schema.outputs] if schema is not None else []
    for index, value in reversed(list(enumerate(node.outputs))):
        in_use = value.uses() or value.is_graph_output() or not context.is_generated(value)
        if in_use or not 0 < index < len(optional) or not optional[index]:
            break
        node.resize_outputs(index)
    for value in node.outputs:
        if value.type is not None and value.name and not value.is_graph_output():
            declare_numbers(value, facts_of(value))


def _redeclare_ports(context: Context, node: ir.Node) -> None:
    """onnxruntime folds Shape nodes by what a subgraph declares, and the backward graph adds such nodes."""
    for value in (port for graph in subgraphs(node) for port in (*graph.inputs, *graph.outputs)):
        facts = facts_of(value)
        is_known = facts.shape is not None or facts.rank_varies or value.type is None
        if is_known and not context.is_generated(value):
            declare_numbers(value, facts)


def _remove_unused_initializers(graph: ir.Graph, pinned: Collection[ir.Value]) -> None:
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_input() or value.is_graph_output() or value in pinned):
            del graph.initializers[name]


def _complete_functions(context: Context, model: ir.Model) -> None:
    ordered = callees_first(model)
    for graph in model.graph, *(function.graph for function in ordered):
        for call in calls_in(graph, model):
            # What a function saves for one call, it returns to all.
            call.resize_outputs(len(model.functions[call.op_identifier()].outputs))
            for index, value in enumerate(call.outputs):
                value.name = value.name or context.names.fresh(f"{call.name}/output_{index}")
    for function in ordered:
        domains = {node.domain for graph in nested(function.graph) for node in graph}
        for domain in sorted(domains | {function.domain}):
            version = model.opset_imports.setdefault(domain, function.opset_imports.get(domain, 1))
            function.opset_imports.setdefault(domain, version)
        # One function may serve calls with different sizes.
        for value in *function.inputs, *(output for node in function for output in node.outputs):
            value.type = value.shape = None
    model.functions.clear()
    model.functions.update((function.identifier(), function) for function in ordered)
