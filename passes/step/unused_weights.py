"""Finds out at run time whether a gradient reaches a weight, as PyTorch shows by `grad is None`.

This is activity analysis with conditions. An If passes on what its taken branch reads, and a loop what any of
its iterations does. Where the answer depends on values inside a subgraph, that gains a bool output.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import BodyActivity
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.shapes.facts import Facts, record
from onnx_autodiff.compiler.shapes.sizes import non_negative
from onnx_autodiff.passes.base.results import Selection

# Holds if any of its bool scalars does. None stands for true.
Condition = tuple[ir.Value | None, ...]
ALWAYS: Condition = (None,)
NEVER: Condition = ()
_FLAG = Facts(ir.DataType.BOOL, ())


def reached_weights(context: Context, selection: Selection) -> dict[ir.Value, ir.Value]:
    """Return, for each weight that a run may leave without a gradient, a bool: whether this run has one."""
    if context.options.optimizer is None:
        return {}
    graph = context.model.graph
    analysis = _Analysis(context)
    found = analysis.of_graph(graph, selection.wrt, selection.of, set(selection.stopped))
    return {w: analysis.flag(graph, found[w]).value for w in selection.wrt if found[w] != ALWAYS}


def _either(a: Condition, b: Condition) -> Condition:
    return ALWAYS if ALWAYS in (a, b) else tuple(dict.fromkeys([*a, *b]))


class _Analysis:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Appending needs no care for order: only outputs and later flags read a flag.
        self._builder = functools.cache(lambda graph: Builder(context, graph, prefix="reached"))
        self._tasks: dict[Hashable, dict[ir.Value, Condition]] = {}
        self._outputs: dict[Hashable, int] = {}

    def of_graph(
        self,
        graph: ir.Graph,
        wrt: Sequence[ir.Value],
        of: Sequence[ir.Value],
        stopped: Collection[ir.Value] = (),
    ) -> dict[ir.Value, Condition]:
        """Return when a gradient from `of` reaches each value."""
        active = self._context.activity.active(graph, wrt, of, stopped)
        found: dict[ir.Value, Condition] = defaultdict(tuple, dict.fromkeys(of, ALWAYS))
        for node in reversed(list(graph)):
            seeded: dict[Condition, list[ir.Value]] = defaultdict(list)
            for output in node.outputs:
                if output in active and output not in stopped and found[output]:
                    seeded[found[output]].append(output)
            for outside, outputs in seeded.items():
                for value, inside in self._of_node(node, active, outputs):
                    if found[value] != ALWAYS:
                        found[value] = _either(found[value], self._both(graph, outside, inside))
        return found

    def flag(self, graph: ir.Graph, condition: Condition) -> Expr:
        op = self._builder(graph)
        if condition in (ALWAYS, NEVER):
            return op.constant(condition == ALWAYS)
        return functools.reduce(Expr.__or__, (op.wrap(x) for x in condition if x is not None))

    def _both(self, graph: ir.Graph, a: Condition, b: Condition) -> Condition:
        if ALWAYS in (a, b):
            return b if a == ALWAYS else a
        return ((self.flag(graph, a) & self.flag(graph, b)).value,) if a and b else NEVER

    def _of_node(
        self, node: ir.Node, active: Collection[ir.Value], seeded: list[ir.Value]
    ) -> Iterator[tuple[ir.Value, Condition]]:
        """When a gradient that arrives at the outputs `seeded` goes on to each operand."""
        activity = self._context.activity
        if not self._context.transparent_bodies(node):
            sources = activity.sources(node)
            yield from ((x, ALWAYS) for y in seeded for x in sources.get(y, ()) if x in active)
            return
        tasks = activity.tasks(node, active, seeded)
        insides = [self._of_task(task) for task in tasks]
        if is_op(node, "If"):
            for x in dict.fromkeys(x for task in tasks for x in task.wrt):
                yield x, self._out_of_branches(node, tasks, tuple(inside[x] for inside in insides))
            return
        (task,), (inside,) = tasks, insides
        hand_out = self._out_of_loop if is_op(node, "Loop", "Scan") else self._out_of_call
        yield from ((state.initial, ALWAYS) for state in task.body.carried)
        captured = [(x, x) for x in task.wrt[len(task.body.entries) :]]
        for outer, inner in [*task.body.inputs, *captured]:
            if outer is not None and inside[inner]:
                yield outer, hand_out(node, task.body.graph, inside[inner])

    def _of_task(self, task: BodyActivity) -> dict[ir.Value, Condition]:
        key = (task.body.graph, tuple(task.wrt), tuple(task.of))
        if key not in self._tasks:
            self._tasks[key] = self.of_graph(task.body.graph, task.wrt, task.of)
        return self._tasks[key]

    def _out_of_branches(
        self, node: ir.Node, tasks: list[BodyActivity], insides: tuple[Condition, ...]
    ) -> Condition:
        if insides in ((ALWAYS, ALWAYS), (NEVER, NEVER)):
            return insides[0]
        if insides in ((ALWAYS, NEVER), (NEVER, ALWAYS)):
            taken = self._builder(node.graph).wrap(operands(node)[0]).reshape([])
            return ((taken if insides[0] else ~taken).value,)
        if (node, insides) not in self._outputs:
            for task, inside in zip(tasks, insides, strict=True):
                self._outputs[node, insides] = self._add_output(self.flag(task.body.graph, inside))
        return (self._output(node, self._outputs[node, insides], _FLAG),)

    def _out_of_call(self, node: ir.Node, graph: ir.Graph, inside: Condition) -> Condition:
        if inside == ALWAYS:
            return ALWAYS
        if (graph, inside) not in self._outputs:
            self._outputs[graph, inside] = self._add_output(self.flag(graph, inside))
        return (self._output(node, self._outputs[graph, inside], _FLAG),)

    def _out_of_loop(self, node: ir.Node, body: ir.Graph, inside: Condition) -> Condition:
        trips = body.meta["trips"]
        if inside == ALWAYS and (is_op(node, "Scan") or non_negative(trips - 1)):
            return ALWAYS
        if (body, inside) not in self._outputs:
            # A Loop's body returns its condition first, and the node does not.
            position = self._add_output(self.flag(body, inside).cast(FLOAT))
            self._outputs[body, inside] = position - is_op(node, "Loop")
            for name in "scan_output_axes", "scan_output_directions":
                if (given := node.attributes.get_ints(name)) is not None:
                    node.attributes.add(ir.AttrInt64s(name, [*given, 0]))
        stack = self._output(node, self._outputs[body, inside], Facts(FLOAT, (trips,)))
        return ((self._builder(node.graph).wrap(stack).sum() > 0).value,)

    def _add_output(self, x: Expr) -> int:
        control_flow.add_output(x.op, x)
        return len(x.op.graph.outputs) - 1

    def _output(self, node: ir.Node, index: int, facts: Facts) -> ir.Value:
        node.resize_outputs(max(index + 1, len(node.outputs)))
        for value in node.outputs:
            value.name = value.name or ""
        output = node.outputs[index]
        if not output.name:
            output.name = self._context.names.fresh(f"{node.name}/reached")
            record(output, facts)
        return output
