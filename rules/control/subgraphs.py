"""What the rules for calls, branches and loops share: finding their tasks, and saving from inside."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import BodyActivity
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.residuals import shape_facts
from onnx_autodiff.compiler.autodiff.reverse import Backward
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.build.workspace import Workspace

Seeds = dict[ir.Value | None, Expr]


def tasks(s: Site, gs: Sequence[Expr | None]) -> tuple[list[BodyActivity], Seeds]:
    """Return what to differentiate in each of the node's graphs, and the gradients of its outputs."""
    seeds = {output: g for output, g in zip(s.node.outputs, gs, strict=True) if g is not None}
    s.unbounded |= s.context.has_singularity
    return s.context.activity.tasks(s.node, s.active, seeds), dict(seeds.items())


def editing(context: Workspace, graph: ir.Graph) -> Builder:
    """Return a builder that appends to a forward graph."""
    return Builder(context, graph, prefix=f"{graph.name}/saved")


def output_index(context: Context, graph: ir.Graph, value: ir.Value, start: int = 0) -> int | None:
    """Return where `graph` already returns `value`, under any name."""
    origin, outputs = context.effects.origin, enumerate(graph.outputs)
    return next((index for index, x in outputs if index >= start and origin(x) is origin(value)), None)


def shape_inside(context: Context, graph: ir.Graph, value: ir.Value) -> ir.Value:
    """Return the shape of `value`, computed in the forward graph so that it can be saved instead."""
    shapes: dict[ir.Value, ir.Value] = graph.meta.setdefault("shapes", {})
    if value not in shapes:
        (shape,) = editing(context, graph).append(ir.Node("", "Shape", [value]), [shape_facts(value)])
        shapes[value] = shape.value
    return shapes[value]


def connect(s: Site, backward: Backward, fetch: Callable[[ir.Value], Expr]) -> dict[ir.Value, Expr]:
    """Return what to feed each value and shape port.

    `fetch` gives a forward value as it is seen from outside.
    """
    graph = backward.forward
    s.approximate |= bool(backward.approximate)
    connections = {port: fetch(value) for value, port in backward.values.items()}
    for value, port in backward.shapes.items():
        at_hand = value.graph is not graph or value.is_graph_input() or value.is_graph_output()
        connections[port] = (
            s.op.Shape(fetch(value)) if at_hand else fetch(shape_inside(s.context, graph, value))
        )
    return connections
