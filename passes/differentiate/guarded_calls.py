"""Inlines the elementwise functions between a Where and an infinite derivative that it may discard.

The mask of a Where travels with the gradient through elementwise operators, but not through a call.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.guards import may_be_singular
from onnx_autodiff.compiler.graph.functions import callees_first
from onnx_autodiff.compiler.graph.graphs import is_op, nested, operands
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.base.inlining import inline_call
from onnx_autodiff.passes.base.results import Selection


def inline_guarded_calls(context: Context, selection: Selection) -> None:
    model = context.model
    while model.functions:
        graphs = [model.graph, *(function.graph for function in callees_first(model))]
        found = (_guarded_calls(context, part) for graph in graphs for part in nested(graph))
        if not (calls := [call for guarded in found for call in guarded]):
            return
        for call in calls:
            inline_call(context, call, "guard a gradient")
        annotate(context, selection)


def _guarded_calls(context: Context, graph: ir.Graph) -> Iterator[ir.Node]:
    contents = {node: found for node in graph if (found := _elementwise_contents(context, node))}
    singular: set[ir.Node | None] = set()
    for node, inside in contents.items():
        if any(map(may_be_singular, inside)) or any(value.producer() in singular for value in operands(node)):
            singular.add(node)
    guarded: set[ir.Node | None] = set()
    for node, inside in reversed(contents.items()):
        selects, producers = any(is_op(x, "Where") for x in inside), [x.producer() for x in operands(node)]
        # A function that holds both the Where and all that is singular guards itself.
        if node in singular and (node in guarded or (selects and not singular.isdisjoint(producers))):
            guarded.update(producers)
            if node.op_identifier() in context.model.functions:
                yield node


def _elementwise_contents(context: Context, node: ir.Node) -> list[ir.Node]:
    """Return the operators that `node` runs, if all of them are elementwise and it is free to be inlined."""
    function = context.model.functions.get(node.op_identifier())
    if function is None:
        rule = context.rule_for(node)
        return [node] if is_op(node, "Constant") or (rule is not None and rule.elementwise) else []
    if not context.transparent_bodies(node) or context.effects.of_node(node) or node.device_configurations:
        return []
    found: dict[ir.Node, None] = {}
    for inner in function:
        if not (inside := _elementwise_contents(context, inner)):
            return []
        found.update(dict.fromkeys(inside))
    return list(found)
