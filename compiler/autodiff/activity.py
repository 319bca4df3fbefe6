"""Activity analysis: a value is active if it is varied and useful.

A varied value depends on a required tensor, and a useful one reaches a seed. Only active values get
gradients.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import RULES
from onnx_autodiff.compiler.graph.graphs import captures, operands, operator_name
from onnx_autodiff.compiler.graph.ports import Body
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of

Edges = Mapping[ir.Value, Sequence[ir.Value]]


def carries_gradient(value: ir.Value) -> bool:
    """Return whether `value` can have a gradient.

    A value of unknown type counts, so that what blocks its gradient is reported and not skipped.
    """
    facts = facts_of(value)
    return bool(value.name) and (facts.dtype is None or facts.dtype.is_floating_point() or facts.quantized)


def gradient_type(facts: Facts) -> ir.DataType | None:
    """Return a tensor's own type, or float32 for the integers and the tiny floats of quantized models."""
    dtype = facts.dtype
    return (
        dtype if dtype is None or (dtype.is_floating_point() and dtype.bitwidth >= 16) else ir.DataType.FLOAT
    )


def gradient_facts(value: ir.Value) -> Facts:
    facts = facts_of(value)
    containers = tuple(kind for kind in facts.containers if kind != "optional")
    return replace(facts, dtype=gradient_type(facts), data=None, containers=containers, quantized=False)


@dataclass(frozen=True)
class BodyActivity:
    """What to differentiate in one graph that a node runs."""

    body: Body
    wrt: list[ir.Value]
    of: list[ir.Value]


class Activity:
    """Activity analysis across calls, branches and loops.

    Each subgraph's dependencies are summarised once.
    """

    def __init__(self, bodies: Callable[[ir.Node], list[Body]]) -> None:
        """`bodies` gives the graphs of a node that gradients flow through."""
        self._bodies = bodies
        self._summaries: dict[ir.Graph, Edges] = {}

    def sources(self, node: ir.Node) -> Edges:
        """Return, for each output, the operands that its gradient flows to."""
        outputs = list(filter(carries_gradient, node.outputs))
        if not outputs:
            return {}
        if run := self._bodies(node):
            wiring, visible = self._wiring(run), operands(node)
            found = {output: reachable([output], wiring) for output in outputs}
            return {output: [x for x in visible if x in reached] for output, reached in found.items()}
        rule = RULES.get(operator_name(node))
        if rule and rule.constant_outputs:
            outputs = [y for y in outputs if y.index() not in rule.constant_outputs]
        ignored = rule.ignores if rule else ()
        read = [x for i, x in enumerate(node.inputs) if i not in ignored] if ignored else operands(node)
        return dict.fromkeys(outputs, tuple(x for x in read if x is not None and carries_gradient(x)))

    def varied(
        self, graph: ir.Graph, wrt: Iterable[ir.Value], stopped: Collection[ir.Value] = ()
    ) -> set[ir.Value]:
        """Return the values that depend on `wrt`."""
        found = set(wrt)
        for node in graph:
            for output, sources in self.sources(node).items():
                if output not in stopped and not found.isdisjoint(sources):
                    found.add(output)
        return found

    def useful(
        self, graph: ir.Graph, of: Iterable[ir.Value], stopped: Collection[ir.Value] = ()
    ) -> set[ir.Value]:
        """Return the values that `of` depends on."""
        found = set(of)
        for node in reversed(graph):
            if not found.isdisjoint(node.outputs):
                for output, sources in self.sources(node).items():
                    if output in found and output not in stopped:
                        found.update(sources)
        return found

    def active(
        self,
        graph: ir.Graph,
        wrt: Iterable[ir.Value],
        of: Iterable[ir.Value],
        stopped: Collection[ir.Value] = (),
    ) -> set[ir.Value]:
        return self.varied(graph, wrt, stopped) & self.useful(graph, of, stopped)

    def tasks(
        self, node: ir.Node, active: Collection[ir.Value], seeded: Collection[ir.Value]
    ) -> list[BodyActivity]:
        """Return what to differentiate inside `node`, given its active operands and its seeded outputs."""
        run = self._bodies(node)
        wiring, readers = self._wiring(run), defaultdict(list)
        for value, sources in wiring.items():
            for source in sources:
                readers[source].append(value)
        live = reachable([x for x in operands(node) if x in active], readers) & reachable(seeded, wiring)
        tasks = []
        for body in run:
            carried = [state for state in body.carried if state.current in live or state.final in seeded]
            inputs = [link for link in body.inputs if link.inner in live and link.outer in active]
            outputs = [link for link in body.outputs if link.outer in seeded]
            captured = [x for x in captures(body.graph) if x in live and x in active]
            part = Body(body.graph, inputs, outputs, carried)
            tasks.append(
                BodyActivity(part, [*(x for _, x in part.entries), *captured], [x for _, x in part.exits])
            )
        return tasks

    def _wiring(self, run: Sequence[Body]) -> Edges:
        """Return the dependency edges between the ports of a node and those of its graphs."""
        wiring: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for body in run:
            links: list[tuple[ir.Value | None, ir.Value | None]] = [*body.exits]
            links += [(inner, outer) for outer, inner in body.entries]
            for state in body.carried:
                links += [(state.current, state.next), (state.final, state.initial)]
            for value, source in links:
                if value is not None and source is not None and carries_gradient(source):
                    wiring[value].append(source)
            for output, sources in self._summary(body.graph).items():
                wiring[output].extend(sources)
        return wiring

    def _summary(self, graph: ir.Graph) -> Edges:
        """Return, for each output of a graph, the inputs and captures that it depends on."""
        if graph not in self._summaries:
            entries = [*graph.inputs, *captures(graph)]
            depends = {value: 1 << bit for bit, value in enumerate(entries)}
            for node in graph:
                for output, sources in self.sources(node).items():
                    depends[output] = 0
                    for source in sources:
                        depends[output] |= depends.get(source, 0)
            self._summaries[graph] = {
                output: [x for bit, x in enumerate(entries) if depends.get(output, 0) >> bit & 1]
                for output in graph.outputs
            }
        return self._summaries[graph]


def reachable(starts: Iterable[ir.Value], edges: Edges) -> set[ir.Value]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(edges.get(pending.pop(), ())) - found
        found |= new
        pending.extend(new)
    return found
