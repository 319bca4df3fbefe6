"""Calls to a model's own functions. The gradient of a call is a call to a backward function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.autodiff.activity import BodyActivity, gradient_facts
from onnx_autodiff.compiler.autodiff.context import CALL, Context
from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.residuals import stitch
from onnx_autodiff.compiler.autodiff.reverse import Backward, grow
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.graph.functions import define
from onnx_autodiff.compiler.graph.ports import bodies
from onnx_autodiff.compiler.shapes import sizes
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of
from onnx_autodiff.compiler.shapes.inference import entered_at
from onnx_autodiff.rules.control.subgraphs import connect, output_index, tasks


@vjp(CALL, multi_output=True)
def call(s: Site, gs: Sequence[Expr | None], *arguments: Expr | None) -> Grads:
    (task,), seeds = tasks(s, gs)
    function, backward = _backward_function(s.context, s.node, task)
    connections = connect(s, backward, lambda value: _fetch(s, task.body.graph, value))
    connections |= {
        port: seeds[link.outer] for port, link in zip(backward.seeds, task.body.outputs, strict=True)
    }
    reached = [
        outer for outer, inner in task.body.inputs if outer is not None and inner in backward.gradients
    ]
    if not reached:
        return
    inputs = [connections[port].value for port in function.inputs]
    node = ir.Node(function.domain, function.name, inputs, num_outputs=len(reached))
    results = s.op.append(node, [gradient_facts(value) for value in reached])
    for port, inside in zip([*inputs, *node.outputs], [*function.inputs, *function.outputs], strict=True):
        placement.shard_like(node, port, inside)
    yield from zip(map(s.read, reached), results, strict=True)


def _backward_function(context: Context, node: ir.Node, task: BodyActivity) -> tuple[ir.Function, Backward]:
    """Return the backward function, grown once for each choice of active inputs and seeded outputs."""
    # Nobody knows which of its nodes has the side effect, so none may run again.
    strategy = "add-fwd-outputs" if context.effects.is_marked(node) else None
    key = (task.body.graph, tuple(task.wrt), tuple(task.of), strategy)
    if key not in context.grown:
        backward = grow(context, task.body.graph, task.wrt, task.of, sparse=task.wrt)
        stitch(context, backward, strategy, barriers=True)
        graph = backward.graph
        ports = [*backward.seeds, *backward.values.values(), *backward.shapes.values()]
        graph.inputs.extend(port for port in ports if port.uses())
        graph.outputs.extend(backward.gradients.values())
        context.grown[key] = define(context.model, node.domain, f"{node.op_type}_grad", graph), backward
    grown: tuple[ir.Function, Backward] = context.grown[key]
    return grown


def _fetch(s: Site, graph: ir.Graph, value: ir.Value) -> Expr:
    if value.is_graph_input() and (argument := s.node.inputs[graph.inputs.index(value)]) is not None:
        return s.read(argument)
    index = output_index(s.context, graph, value)
    if index is None:
        index = len(graph.outputs)
        graph.outputs.append(value)
    return s.saved(index, value, _seen_by_caller(s, value))


def _seen_by_caller(s: Site, value: ir.Value) -> Facts:
    """Return the facts of a value inside the function, in terms of this call's own sizes."""
    (body,) = bodies(s.node, s.context.model.functions)
    pairs = [(facts_of(outer), facts_of(inner)) for outer, inner in body.inputs if outer is not None]
    same = {
        m: n for outer, inner in pairs for m, n in zip(inner.shape or (), outer.shape or (), strict=False)
    }
    given = [
        n
        for outer, _ in pairs
        for n in (*(outer.shape or ()), *(outer.entries or ()))
        if isinstance(n, int | sizes.Symbol)
    ]

    def outside(axis: int, size: sizes.Size) -> sizes.Size:
        if isinstance(size, int) or size in same:
            return size if isinstance(size, int) else same[size]
        follows_from_arguments = sizes.born(size) < entered_at(body.graph)
        kind = f"axis {axis} of {value.name} in {s.node.op_type}"
        return sizes.derived(kind, 0, *given) if follows_from_arguments else sizes.unknown()

    facts = facts_of(value)
    return replace(
        facts, data=None, shape=facts.shape and tuple(outside(*pair) for pair in enumerate(facts.shape))
    )
