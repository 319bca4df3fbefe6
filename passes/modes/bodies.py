"""Tangents through If, Loop and Scan. They travel beside their values, so that nothing is taped."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import BodyActivity, gradient_facts
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.summation import zeros
from onnx_autodiff.compiler.build.control_flow import add_output, declare_numbers
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, rewire
from onnx_autodiff.compiler.graph.ports import loop_body, scan_layout

Tangents = Mapping[ir.Value, Expr]
# Adds the tangents of some values to a graph, given those of its inputs and captures.
Push = Callable[[ir.Graph, Tangents, Sequence[ir.Value]], Tangents]


def carry_tangents(
    op: Builder, node: ir.Node, tangents: Tangents, outputs: Collection[ir.Value], push: Push
) -> tuple[ir.Node, dict[ir.Value, Expr]]:
    """Return the node that takes the place of `node`, and the tangents of `outputs`."""
    assert isinstance(op.context, Context)
    tasks = op.context.activity.tasks(node, tangents, outputs)
    if not is_op(node, "If"):
        return _through_loop(op, node, tasks[0], tangents, push)
    for task in tasks:
        _return_tangents(op, task, push(task.body.graph, {x: tangents[x] for x in task.wrt}, task.of))
    found = {y: _port(op, y) for y, _ in tasks[0].body.outputs if y is not None}
    return rewire(node, node.inputs, [*node.outputs, *(t.value for t in found.values())]), found


def _through_loop(
    op: Builder, node: ir.Node, task: BodyActivity, tangents: Tangents, push: Push
) -> tuple[ir.Node, dict[ir.Value, Expr]]:
    whole, active, graph = loop_body(node), task.body, task.body.graph
    skipped, count, added = 2 * is_op(node, "Loop"), len(whole.carried), len(active.carried)
    entries = {inner: _port(op, inner) for _, inner in active.entries}
    captured = {x: tangents[x] for x in task.wrt[len(entries) :]}
    _return_tangents(op, task, push(graph, entries | captured, task.of))
    for side, links, chosen in (
        ("input", whole.inputs, active.inputs),
        ("output", whole.outputs, active.outputs),
    ):
        layout = scan_layout(node, side, len(links))
        layout += [layout[links.index(link)] for link in chosen]
        for what, numbers in zip(("axes", "directions"), zip(*layout, strict=True), strict=False):
            if (name := f"scan_{side}_{what}") in node.attributes:
                node.attributes.add(ir.AttrInt64s(name, numbers))
    if whole.inputs:
        node.attributes.add(ir.AttrInt64("num_scan_inputs", len(whole.inputs) + len(active.inputs)))

    def arranged(old: Sequence[ir.Value | None], new: Sequence[ir.Value], first: int) -> list[ir.Value]:
        """The carried tangents follow the carried values, and the others come last."""
        return [*old[: first + count], *new[:added], *old[first + count :], *new[added:]]  # type: ignore[list-item]

    ports = [declare_numbers(t.value, t.facts) for t in entries.values()]
    graph.inputs[:] = arranged(list(graph.inputs), ports, skipped)
    before = len(graph.outputs) - len(active.exits)
    graph.outputs[:] = arranged(graph.outputs[:before], graph.outputs[before:], skipped // 2)
    starts = [tangents[x] if x in tangents else zeros(op.wrap(x)) for x, _ in active.entries if x is not None]
    results = [_port(op, outer or inner) for outer, inner in active.exits]
    inputs = arranged(
        [*node.inputs, *[None] * (skipped - len(node.inputs))], [t.value for t in starts], skipped
    )
    unused = [_port(op, state.current).value for state in whole.carried[len(node.outputs) :]]
    node.prepend(op.release())
    successor = rewire(node, inputs, arranged([*node.outputs, *unused], [t.value for t in results], 0))
    return successor, {y: t for (y, _), t in zip(active.exits, results, strict=True) if y is not None}


def _return_tangents(outer: Builder, task: BodyActivity, found: Tangents) -> None:
    op = Builder(outer.context, task.body.graph, f"{task.body.graph.name}/tangent")
    for y in task.of:
        add_output(op, op.wrap(found[y].value) if y in found else zeros(op.wrap(y)))


def _port(op: Builder, value: ir.Value) -> Expr:
    return op.placeholder(f"{value.name}/tangent", gradient_facts(value))
