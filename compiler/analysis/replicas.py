"""Replica-equal analysis for data parallel training: which values may differ between replicas.

A node's outputs are equal on all replicas when all that it reads is, unless it is a random operator or has a
side effect. So weights and constants are equal, as is whatever derives from them alone. They need no all-
reduce.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.effects import Effects
from onnx_autodiff.compiler.graph.graphs import captures, is_op, operands
from onnx_autodiff.compiler.graph.ports import Body, Functions, bodies, scan_layout
from onnx_autodiff.compiler.shapes.facts import facts_of

Values = Collection[ir.Value]


def differing_values(model: ir.Model, data: Iterable[ir.Value]) -> Values:
    """Return the values of the top graph that may differ, where the inputs `data` do."""
    return _Analysis(model.functions).of_graph(model.graph, frozenset(data))


class _Analysis:
    def __init__(self, functions: Functions) -> None:
        self._functions, self._effects = functions, Effects(functions)
        self._known: dict[tuple[ir.Graph, frozenset[ir.Value]], Values] = {}

    def of_graph(self, graph: ir.Graph, entries: frozenset[ir.Value]) -> Values:
        """Return the values of `graph` that may differ, given the inputs and captures that do."""
        if (graph, entries) not in self._known:
            found = set(entries)
            for node in graph:
                found.update(self._of_node(node, found))
            self._known[graph, entries] = found
        return self._known[graph, entries]

    def _of_node(self, node: ir.Node, found: Values) -> Values:
        if not self._effects.of_node(node) and not any(x in found for x in operands(node)):
            return ()
        run = bodies(node, self._functions)
        if not run or self._effects.is_marked(node) or _may_diverge(node, run[0], found):
            return node.outputs
        outputs: list[ir.Value] = []
        for body in run:
            inside = self._of_body(body, found)
            if is_op(node, "Loop") and body.graph.outputs[0] in inside:  # They may stop at different times.
                return node.outputs
            outputs += [outer for outer, inner in body.outputs if outer is not None and inner in inside]
            outputs += [x.final for x in body.carried if x.final is not None and x.current in inside]
        return outputs

    def _of_body(self, body: Body, found: Values) -> Values:
        """Return the values of a body that may differ, as a fixed point.

        A carried value differs if it does in any iteration, so this repeats until no more are found.
        """
        entries = frozenset(x for x in captures(body.graph) if x in found)
        entries |= {inner for outer, inner in body.entries if outer in found}
        while True:
            inside = self.of_graph(body.graph, entries)
            grown = entries | {state.current for state in body.carried if state.next in inside}
            if grown == entries:
                return inside
            entries = grown


def _may_diverge(node: ir.Node, body: Body, found: Values) -> bool:
    """Return whether replicas may take different branches, or be given different numbers of iterations."""
    if is_op(node, "If", "Loop"):
        return any(x in found for x in node.inputs[:2])
    if not is_op(node, "Scan"):
        return False
    scanned = zip(body.inputs, scan_layout(node, "input", len(body.inputs)), strict=True)
    return all(link.outer in found and not _is_fixed(link.outer, axis) for link, (axis, _) in scanned)


def _is_fixed(value: ir.Value | None, axis: int) -> bool:
    shape = None if value is None else facts_of(value).shape
    return shape is not None and isinstance(shape[axis], int)
