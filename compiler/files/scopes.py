"""Puts a loaded graph's nodes in topological order, and gives each name one meaning in every scope."""

from __future__ import annotations

import graphlib
from collections import ChainMap

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.validate import assigned_twice
from onnx_autodiff.compiler.graph import graphs

_NODES_SHOWN = 8


def resolve_scopes(model: ir.Model) -> None:
    values, nodes = graphs.Names.of_values(model), graphs.Names.of_nodes(model)
    for root in model.graph, *(function.graph for function in model.functions.values()):
        _return_captures(root, ChainMap(), values, nodes)
        _sort(root)
        _unshadow(root, ChainMap(), values)


def _return_captures(
    graph: ir.Graph, outer: ChainMap[str | None, ir.Value], values: graphs.Names, nodes: graphs.Names
) -> None:
    """Add an Identity where a subgraph returns an outer value, which onnx-ir leaves dangling."""
    own = {value.name: value for value in graphs.defined(graph)}
    for index, output in enumerate(graph.outputs):
        if output.name not in own:
            result = ir.Value(name=values.fresh(str(output.name)), type=output.type, shape=output.shape)
            name = nodes.fresh("Identity")
            graph.append(ir.node("Identity", [outer[output.name]], outputs=[result], name=name))
            graph.outputs[index] = result
    for node in graph:
        for subgraph in graphs.subgraphs(node):
            _return_captures(subgraph, outer.new_child(own), values, nodes)


def _producers(node: ir.Node) -> list[ir.Node]:
    found = (value.producer() for value in graphs.operands(node))
    return [producer for producer in found if producer is not None and producer.graph is node.graph]


def _sort(root: ir.Graph) -> None:
    disordered = [graph for graph in graphs.nested(root) if not _is_sorted(graph)]
    for graph in disordered:
        _refuse_cycle(graph)
    if disordered:
        root.sort()


def _is_sorted(graph: ir.Graph) -> bool:
    position = {node: index for index, node in enumerate(graph)}
    return all(position[producer] < position[node] for node in graph for producer in _producers(node))


def _refuse_cycle(graph: ir.Graph) -> None:
    """Raise an error that names a cycle. onnx-ir's topological sort does not say where one is."""
    try:
        graphlib.TopologicalSorter({node: _producers(node) for node in graph}).prepare()
    except graphlib.CycleError as error:
        cycle = [f"'{node.name}' ({graphs.operator_name(node)})" for node in error.args[1]]
        shown = cycle if len(cycle) <= _NODES_SHOWN else [*cycle[: _NODES_SHOWN - 1], "...", cycle[-1]]
        raise AutodiffError(
            f"Graph '{graph.name}' has a cycle, through the nodes {' -> '.join(shown)}. "
            "Express the feedback as a Loop or a Scan."
        ) from error


def _unshadow(graph: ir.Graph, outer: ChainMap[str | None, bool], names: graphs.Names) -> None:
    """Rename the values that hide outer ones, which a backward graph may have to read beside them.

    `outer` says of each name in the enclosing graphs whether it has its value yet.
    """
    for value in graphs.defined(graph):
        if value.name in outer:
            producer = value.producer()
            if producer is not None and outer[value.name]:
                raise assigned_twice(str(value.name), graphs.describe(producer), "a tensor of an outer graph")
            value.name = names.fresh(str(value.name))
    own = {value.name: value.producer() is None for value in graphs.defined(graph)}
    for node in graph:
        for subgraph in graphs.subgraphs(node):
            _unshadow(subgraph, outer.new_child(own), names)
        own.update((output.name, True) for output in node.outputs if output.name)
