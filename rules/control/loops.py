"""Backpropagation through time: the gradient of a Loop or Scan is another, from the last iteration back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import gradient_facts
from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.residuals import splice, stitch
from onnx_autodiff.compiler.autodiff.reverse import grow
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.autodiff.summation import add, zeros
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import END, Builder, Dim, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.graph.ports import loop_body, scan_layout
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of
from onnx_autodiff.rules.control.loop_reads import take_out_reads
from onnx_autodiff.rules.control.loop_weights import weight_gradient, weight_products
from onnx_autodiff.rules.control.subgraphs import shape_inside, tasks
from onnx_autodiff.rules.control.tapes import Stack, Tape, appended, can_be_stacked, empty_list, joined, tape
from onnx_autodiff.rules.image.windows import with_rank
from onnx_autodiff.rules.tensor.index import scatter_add
from onnx_autodiff.rules.tensor.pieces import Entries, dense


@vjp("Loop", multi_output=True)
def loop(s: Site, gs: Sequence[Expr | None], *inputs: Expr | None, body: ir.Graph) -> Grads:
    back = BackwardLoop(s, gs)
    stacks = [x for x in back.tapes.values() if isinstance(x, Stack)]
    trips: Dim = body.meta["trips"]
    if not isinstance(trips, int):
        counted = stacks[0] if stacks else tape(s, body.inputs[0])
        assert isinstance(counted, Stack)
        trips = s.op.Shape(counted.tensor).take(0)
    last = trips - 1

    def step(index: Expr, states: list[Expr]) -> control_flow.Step:
        iteration = last - index
        return back.step(states, {port: read(iteration) for port, read in back.tapes.items()})

    yield from back.gradients(*control_flow.loop(s.op, trips, back.initial, step, back.carried_facts), trips)


@vjp("Scan", multi_output=True)
def scan(s: Site, gs: Sequence[Expr | None], *inputs: Expr, **attributes: Any) -> Grads:
    back = BackwardLoop(s, gs)
    stacks = [x for x in back.tapes.values() if isinstance(x, Stack)]
    first = (stacks or list(back.scanned.values()))[0]
    trips = s.op.Shape(first.tensor).take(first.axis)
    if back.ragged:
        yield from back.gradients(*_scan_by_loop(s, back, trips), trips)
        return
    stacks = stacks or [Stack(s.op.full([trips], -math.inf, ir.DataType.FLOAT))]

    def step(states: list[Expr], slices: list[Expr]) -> control_flow.Step:
        following, stacked = back.step(states, dict(zip(back.tapes, slices, strict=False)))
        if s.context.quirks.scan_must_read_a_slice and not back.tapes:
            # The slice is minus infinity, and so changes nothing.
            following = [s.op.Max(x, slices[0].cast(x.dtype)).shaped_as(x) for x in following]
        return following, stacked

    written = [back.scanned[inner] for _, inner in back.task.body.inputs]
    results = control_flow.scan(
        s.op,
        back.initial,
        [x.tensor for x in stacks],
        step,
        inputs=[(x.axis, 1 - x.direction) for x in stacks],
        outputs=[(x.axis, 1 - x.direction) for x in written]
        + [(0, 0)] * 2 * (len(back.deferred) + len(back.even)),
    )
    yield from back.gradients(*results, trips)


def _scan_by_loop(s: Site, back: BackwardLoop, trips: Expr) -> tuple[list[Expr], list[Expr]]:
    """Return the same results from a Loop, because a Scan cannot carry a sequence."""
    last, stacks = trips - 1, {port: x for port, x in back.tapes.items() if isinstance(x, Stack)}

    def step(index: Expr, states: list[Expr]) -> control_flow.Step:
        return back.step(
            states, {port: x(index if x.direction else last - index) for port, x in stacks.items()}
        )

    finals, stacked = control_flow.loop(s.op, trips, back.initial, step, back.carried_facts)
    for i, (_, inner) in enumerate(back.task.body.inputs):
        x = back.scanned[inner]
        ordered = stacked[i] if x.direction else stacked[i].slice(0, -1, -END, -1)
        stacked[i] = with_rank(ordered, x.tensor.rank).move_axis(0, x.axis)
    return finals, stacked


class BackwardLoop:
    """The backward body of a Loop or a Scan, and what it needs from outside.

    It carries the gradients of the carried values, a running total for each capture, and each forward value
    that is simply what the iteration after it started with. It stacks the gradients of scanned inputs, and
    the gradient and other operand of each lookup and weight product, which are finished after the loop.
    Other reads of a capture give lists of entries, which it stacks or, if their lengths vary, collects.
    """

    def __init__(self, s: Site, gs: Sequence[Expr | None]) -> None:
        (self.task,), seeds = tasks(s, gs)
        self.s, self.body = s, loop_body(s.node)
        layout = scan_layout(s.node, "input", len(self.body.inputs))
        self.scanned = {
            inner: Stack(s.read(outer), *placement)
            for (outer, inner), placement in zip(self.body.inputs, layout, strict=True)
            if outer is not None
        }
        self._grow()
        # What feeds each port: the same in all iterations, read from a tape, or handed back from the next.
        self.fixed: dict[ir.Value, Expr] = {}
        self.tapes: dict[ir.Value, Tape] = {}
        self.handed_back: dict[ir.Value, ir.Value] = {}
        starts = [seeds.get(state.final) for state in self.task.body.carried]
        self.initial = [
            zeros(self._final(state.next)) if g is None else g
            for g, state in zip(starts, self.task.body.carried, strict=True)
        ]
        self.initial += [zeros(s.read(value)) for value in self.captured]
        self.initial += [empty_list(s.op, _dtype(x)) for part in self.ragged for x in part.vectors]
        self._connect(seeds)

    def _grow(self) -> None:
        context, task, graph = self.s.context, self.task, self.body.graph
        captured = task.wrt[len(task.body.entries) :]
        lookups = [node for node in graph if self._is_lookup(node, captured)]
        found = [node.outputs[0] for node in lookups]
        products = weight_products(context, graph, captured)
        weights = {node.inputs[1] for node in products}
        results = [*found, *(node.outputs[0] for node in products)]
        wrt = [*(value for value in task.wrt if value not in weights), *results]
        self.backward = backward = grow(
            context, graph, wrt, task.of, stopped=found, sparse=[*captured, *results]
        )
        op = Builder(context, backward.graph, prefix=f"{self.s.node.name}/grad")
        parts = take_out_reads(op, backward, captured)
        self.even, self.ragged = ([part for part in parts if part.is_even == kind] for kind in (True, False))
        self.captured = [value for value in captured if value in backward.gradients]
        self.deferred = {
            node: op.copy(op.wrap(backward.port(operands(node)[int(node in lookups)]))).value
            for node in (*lookups, *products)
            if node.outputs[0] in backward.gradients
        }
        returned = {context.effects.origin(inner) for _, inner in self.body.exits}
        stitch(context, backward, can_be_saved=lambda x: x in returned or can_be_stacked(x, graph))
        self.s.approximate |= bool(backward.approximate)

    def _is_lookup(self, node: ir.Node, captured: Sequence[ir.Value]) -> bool:
        """Return whether `node` gathers from a capture, where dense gradients would take quadratic time."""
        if not is_op(node, "Gather") or "Gather" in self.s.context.supplied:
            return False
        table, indices = node.inputs
        return (
            table in captured
            and indices is not None
            and facts_of(indices).static_shape is not None
            and facts_of(node.outputs[0]).shape is not None
        )

    def _connect(self, seeds: Mapping[ir.Value | None, Expr]) -> None:
        s, backward = self.s, self.backward
        layout = dict(
            zip(self.body.outputs, scan_layout(s.node, "output", len(self.body.outputs)), strict=True)
        )
        stacked_seeds = backward.seeds[len(self.task.body.carried) :]
        for port, link in zip(stacked_seeds, self.task.body.outputs, strict=True):
            self.tapes[port] = Stack(seeds[link.outer], *layout[link])
        for value, port in backward.values.items():
            self._provide(port, value)
        for value in operands(s.node):
            s.op.offer_sizes(s.read(value))
        for value, port in backward.shapes.items():
            if value.graph is not self.body.graph:
                self.fixed[port] = s.op.Shape(s.read(value))
            elif (shape := s.op.offered_shape(facts_of(value))) is not None:
                self.fixed[port] = s.op.pack(shape)
            else:
                self.tapes[port] = tape(s, shape_inside(s.context, self.body.graph, value))

    def _provide(self, port: ir.Value, value: ir.Value) -> None:
        s, graph, origin = self.s, self.body.graph, self.s.context.effects.origin
        state = next((x for x in self.body.carried if origin(value) is origin(x.next)), None)
        if value.graph is not graph:
            self.fixed[port] = s.read(value)
        elif value in self.scanned:
            self.tapes[port] = self.scanned[value]
        elif is_op(s.node, "Loop") and value is graph.inputs[0]:
            self.tapes[port] = lambda iteration: iteration.reshape(facts_of(value).static_shape or [])
        elif state is not None and origin(value) is state.current:
            self.fixed[port] = s.read(state.initial)
        elif state is not None and state.current in self.backward.values:
            self.handed_back[port] = self.backward.values[state.current]
            self.initial.append(self._final(state.next))
        else:
            self.tapes[port] = tape(s, value)

    def _final(self, following: ir.Value) -> Expr:
        """Return the forward node's result for the carried value that the body returns as `following`."""
        index, state = next((i, x) for i, x in enumerate(self.body.carried) if x.next is following)
        return self.s.output(index, Facts(facts_of(state.current).dtype))

    @property
    def carried_facts(self) -> list[Facts]:
        currents = [gradient_facts(state.current) for state in self.task.body.carried]
        lists = [Facts(_dtype(x), containers=("sequence",)) for part in self.ragged for x in part.vectors]
        handed_back = map(facts_of, self.handed_back.values())
        return [*currents, *map(gradient_facts, self.captured), *lists, *handed_back]

    def step(self, states: list[Expr], taped: Mapping[ir.Value, Expr]) -> control_flow.Step:
        op, carried = self.s.op, self.task.body.carried
        gs, totals, lists, later = _cut(states, len(carried), len(self.captured), 2 * len(self.ragged))
        connections = self.fixed | dict(taped) | dict(zip(self.backward.seeds, gs, strict=False))
        connections |= dict(zip(self.handed_back, later, strict=True))
        found = splice(op, self.backward, connections)
        following = [found[state.current] for state in carried]
        following += [
            add([total, found[x]], f"{x.name}/GradSum")
            for total, x in zip(totals, self.captured, strict=True)
        ]
        following += map(appended, lists, (found[x] for part in self.ragged for x in part.vectors))
        following += [connections[port] for port in self.handed_back.values()]
        stacked = [found[inner] for _, inner in self.task.body.inputs]
        stacked += [x for node, at in self.deferred.items() for x in (found[node.outputs[0]], op.wrap(at))]
        return following, [*stacked, *(found[x] for part in self.even for x in part.vectors)]

    def gradients(self, finals: list[Expr], stacks: list[Expr], trips: Dim) -> Grads:
        s, body = self.s, self.task.body
        outers = [*(state.initial for state in body.carried), *self.captured]
        yield from zip(map(s.read, outers), finals, strict=False)
        yield from zip((self.scanned[inner].tensor for _, inner in body.inputs), stacks, strict=False)
        _, deferred, even = _cut(stacks, len(body.inputs), 2 * len(self.deferred))
        lists = _cut(finals, len(outers), 2 * len(self.ragged))[1]
        vectors = iter([*(x.reshape([-1]) for x in even), *map(joined, lists)])
        for part, *pair in zip([*self.even, *self.ragged], vectors, vectors, strict=True):
            x = s.read(part.capture)
            yield x, dense([Entries(*pair)], x.shape)
        pairs = iter(deferred)
        for node, g, other in zip(self.deferred, pairs, pairs, strict=True):
            if not is_op(node, "Gather"):
                weight = s.read(operands(node)[1])
                yield weight, weight_gradient(node, weight, g, other)
                continue
            table, indices = s.read(operands(node)[0]), other
            axis = node.attributes.get_int("axis", 0) % table.rank
            # After no iteration, the stack has lost its dynamic sizes.
            g = g.reshape([trips, *table.shape[:axis], *indices.shape[1:], *table.shape[axis + 1 :]])
            yield table, scatter_add(table, indices, g.move_axis(0, axis), axis)


def _dtype(value: ir.Value) -> ir.DataType:
    dtype = facts_of(value).dtype
    assert dtype is not None
    return dtype


def _cut(items: list[Expr], *lengths: int) -> list[list[Expr]]:
    """Return runs of these lengths, and then the rest."""
    return [items[a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(lengths), len(items)])]
