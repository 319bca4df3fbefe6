"""Shape inference for a whole model. A function gets the facts that hold at all of its calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.quantized import mark_quantized
from onnx_autodiff.compiler.build.cloning import Cloner
from onnx_autodiff.compiler.graph.functions import callees_first, define, point_at
from onnx_autodiff.compiler.graph.graphs import is_op, subgraphs
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Facts, common, input_facts, with_symbolic_data
from onnx_autodiff.compiler.shapes.sizes import Size, Sizes
from onnx_autodiff.passes.base.named_axes import assume_equal_axes
from onnx_autodiff.passes.base.results import Selection


def annotate(context: Context, selection: Selection | None = None) -> None:
    """Infer all facts again. With a `selection`, axes of one name are assumed equal where that pays."""
    model, inference = context.model, context.inference
    calls: dict[ir.OperatorIdentifier, list[ir.Node]] = defaultdict(list)

    def visit(graph: ir.Graph, repeated: bool) -> None:
        graph.meta["repeated"] = repeated
        for node in graph:
            if node.op_identifier() in model.functions:
                calls[node.op_identifier()].append(node)
            for subgraph in subgraphs(node):
                visit(subgraph, repeated or not is_op(node, "If"))

    inference.top()
    while selection is not None and assume_equal_axes(context, selection):
        inference.top()
    visit(model.graph, repeated=False)
    for original in reversed(callees_first(model)):
        for index, alike in enumerate(_by_signature(calls[original.identifier()])):
            function = _copy(model, original) if index else original
            for call in alike:
                point_at(call, function)
            shared: dict[Sizes, Size] = {}
            arguments = zip(*map(_arguments, alike), strict=True)
            inference.graph(
                function.graph, [with_symbolic_data(common(given, shared)) for given in arguments]
            )
            visit(
                function.graph, any(call.graph is not None and call.graph.meta["repeated"] for call in alike)
            )
    mark_quantized(model)
    context.forget_analyses()


def infer_top_graph(model: ir.Model) -> None:
    """Record the facts of a finished model that has no functions, and change nothing else."""
    Context(model, Options()).inference.top()


def settle_axes(context: Context, selection: Selection) -> None:
    """Infer the facts again if the `selection` makes it pay to assume more input axes equal."""
    if assume_equal_axes(context, selection):
        annotate(context, selection)


def _arguments(call: ir.Node) -> list[Facts]:
    return [facts or Facts() for facts in input_facts(call)]


def _by_signature(calls: list[ir.Node]) -> list[list[ir.Node]]:
    """Return `calls` grouped by their arguments' types and ranks. One backward graph serves a group."""
    groups: dict[Hashable, list[ir.Node]] = defaultdict(list)
    for call in calls:
        groups[tuple((facts.dtype, facts.rank, facts.containers) for facts in _arguments(call))].append(call)
    return list(groups.values())


def _copy(model: ir.Model, function: ir.Function) -> ir.Function:
    graph = Cloner().graph(function.graph)
    graph.meta["source"] = function.graph.meta.get("source", function.graph.name)
    return define(model, function.domain, function.name, graph)
