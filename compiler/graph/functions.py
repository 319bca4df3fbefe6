"""A model's functions: their order, and new ones beside them."""

from __future__ import annotations

import graphlib

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import Names, nested


def calls_in(graph: ir.Graph, model: ir.Model) -> list[ir.Node]:
    return [node for part in nested(graph) for node in part if node.op_identifier() in model.functions]


def callees_first(model: ir.Model) -> list[ir.Function]:
    callees = {
        identifier: [call.op_identifier() for call in calls_in(function.graph, model)]
        for identifier, function in model.functions.items()
    }
    return [model.functions[identifier] for identifier in graphlib.TopologicalSorter(callees).static_order()]


def define(model: ir.Model, domain: str, name: str, graph: ir.Graph) -> ir.Function:
    """Add a function under `name` or, where that is taken, under a name like it."""
    name = Names(taken for _, taken, _ in model.functions).fresh(name)
    function = model.functions[domain, name, ""] = ir.Function(domain, name, graph=graph, attributes=[])
    return function


def point_at(call: ir.Node, function: ir.Function) -> None:
    call.domain, call.op_type, call.overload = function.identifier()
