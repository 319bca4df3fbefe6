"""Replaces the standard's own Gradient operator, which no stock runtime has, by what it stands for."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.residuals import splice, stitch
from onnx_autodiff.compiler.autodiff.reverse import grow
from onnx_autodiff.compiler.build.cloning import Cloner
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import all_nodes, defined, describe, operands
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.base.results import Selection
from onnx_autodiff.passes.differentiate.lower import decompose_path, require_rules

_DOMAIN = "ai.onnx.preview.training"


def expand_gradient_nodes(context: Context) -> None:
    pending = [
        node for node in all_nodes(context.model) if (node.domain, node.op_type) == (_DOMAIN, "Gradient")
    ]
    for node in pending:
        if node.graph is not context.model.graph:
            raise AutodiffError(f"{describe(node)} can only be expanded in the top graph. Move it there.")
    while pending:
        _expand(context, pending.pop(_first_ready(context, pending)))
        context.model.opset_imports.pop(_DOMAIN, None)


def _first_ready(context: Context, pending: list[ir.Node]) -> int:
    """Return the index of a Gradient node that depends on no other.

    `y` is an attribute, so file order does not tell.
    """
    for index, node in enumerate(pending):
        (y,) = _named(context, node, "y")
        if _ancestors(context.model.graph, y, {}).keys().isdisjoint(pending):
            return index
    raise AutodiffError(f"{describe(pending[0])} is part of a cycle: it differentiates its own result.")


def _expand(context: Context, node: ir.Node) -> None:
    graph = context.model.graph
    xs, zs, (y,) = (_named(context, node, name) for name in ("xs", "zs", "y"))
    if len(node.inputs) != len(xs) + len(zs) or len(node.outputs) > len(xs):
        raise AutodiffError(
            f"{describe(node)} needs an input for each of xs and zs, and an output for each of xs."
        )
    # The node's inputs are where to evaluate, and need not be the tensors that it names.
    points = {named: named for named in (*xs, *zs)}
    if list(node.inputs) != [*xs, *zs]:
        op = Builder(context, graph, prefix=node.name or "Gradient")
        for named, given in zip([*xs, *zs], node.inputs, strict=True):
            points[named] = op.copy(op.wrap(given or named)).value
        cloner = Cloner(rename=context.names.fresh, rename_node=context.node_names.fresh, copies=dict(points))
        graph.extend(map(cloner.node, reversed(_ancestors(graph, y, points))))
        y = cloner.copies.get(y, y)
        annotate(context)
    path = Selection([points.get(x, x) for x in xs], [y], list(points.values()))
    require_rules(decompose_path(context, path))
    backward = grow(context, graph, path.wrt, path.of, stopped=set(path.stopped))
    stitch(context, backward, "add-fwd-outputs", shape_suffices=lambda _: False)
    op = Builder(context, prefix=node.name or "Gradient")
    ones = op.full(op.Shape(op.wrap(y)), 1, op.wrap(y).dtype)
    ports = {port: op.wrap(value) for value, port in backward.values.items()} | {backward.seeds[0]: ones}
    gradients = splice(op, backward, ports)
    substitute(op, node, [gradients[x] for x in path.wrt])
    graph.sort()
    context.grown.clear()
    annotate(context)


def _named(context: Context, node: ir.Node, attribute: str) -> list[ir.Value]:
    given = node.attributes[attribute].value if attribute in node.attributes else ()
    values = {value.name: value for value in defined(context.model.graph)}
    names = [given] if isinstance(given, str) else given
    if unknown := [name for name in names if name not in values]:
        raise AutodiffError(
            f"{describe(node)} names '{unknown[0]}' in {attribute}, and there is no such tensor."
        )
    return [values[name] for name in names]


def _ancestors(graph: ir.Graph, y: ir.Value, given: Mapping[ir.Value, ir.Value]) -> dict[ir.Node, None]:
    """Return the nodes that compute `y` from `given` and the graph's inputs, the last first."""
    needed = {y}
    found: dict[ir.Node, None] = {}
    for node in reversed(graph):
        if any(value in needed and value not in given for value in node.outputs):
            found[node] = None
            needed.update(operands(node))
    return found
