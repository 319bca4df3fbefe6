"""Subgraph extraction: a part of a model as a model of its own, and the reverse."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.build.cloning import Cloner
from onnx_autodiff.compiler.graph.graphs import Names, operands
from onnx_autodiff.compiler.shapes.facts import declare, facts_of


def extract(model: ir.Model, role: str, given: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    """Return a model that computes `outputs` from `given`, and from any other inputs that it needs."""
    graph, ports = model.graph, dict.fromkeys(given)
    needed, nodes = {*given, *outputs}, []
    for node in reversed(graph):
        if any(x in needed and x not in ports for x in node.outputs):
            nodes.append(node)
            needed.update(operands(node))
    cloner = Cloner()
    inputs = [cloner.value(x) for x in dict.fromkeys([*given, *graph.inputs]) if x in needed]
    weights = [cloner.copies.get(x) or cloner.value(x) for x in graph.initializers.values() if x in needed]
    copies = [cloner.node(node) for node in reversed(nodes)]
    part = ir.Graph(
        inputs,
        [cloner.copies[x] for x in outputs],
        nodes=copies,
        initializers=weights,
        opset_imports=dict(graph.opset_imports),
        name=f"{graph.name}_{role}",
    )
    for port in *part.inputs, *part.outputs:
        if port.type is None or port.shape is None:
            declare(port, facts_of(port))
    return ir.Model(
        part,
        ir_version=model.ir_version,
        functions=list(model.functions.values()),
        device_configurations=model.device_configurations,
    )


def snapshot(model: ir.Model, role: str, outputs: Sequence[ir.Value]) -> ir.Model:
    """Return a model of `outputs` that stays as it is when later passes grow the functions of `model`."""
    part = extract(model, role, [], outputs)
    part.functions.update({key: function.clone() for key, function in model.functions.items()})
    return part


def append_model(model: ir.Model, part: ir.Model) -> list[ir.Value]:
    """Copy `part` to the end of `model`, whose ports feed it by name, and return what it computes."""
    graph = model.graph
    ports = {x.name: x for x in (*graph.inputs, *graph.outputs)}
    cloner = Cloner(rename=Names.of_values(model).fresh, rename_node=Names.of_nodes(model).fresh)
    for value in dict.fromkeys([*part.graph.inputs, *part.graph.initializers.values()]):
        if value.is_graph_input() and value.name in ports:
            cloner.copies[value] = ports[value.name]
            continue
        copy = cloner.value(value)
        if value.is_graph_input():
            graph.inputs.append(copy)
        if value.is_initializer():
            graph.register_initializer(copy)
    graph.extend([cloner.node(node) for node in part.graph])
    model.functions.update(part.functions)
    return [cloner.copies[x] for x in part.graph.outputs]
