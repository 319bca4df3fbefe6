"""Symbolic shape inference: the facts of every value, from a graph's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import describe, is_op, operator_name, subgraphs
from onnx_autodiff.compiler.graph.op_sets import source_through
from onnx_autodiff.compiler.graph.ports import Body, bodies, scan_layout
from onnx_autodiff.compiler.shapes import contents, onnx_ml, sizes, spatial  # noqa: F401  (for rules)
from onnx_autodiff.compiler.shapes.axes import are_equal, axes_of, facts_of_input
from onnx_autodiff.compiler.shapes.declarations import completed, of_unknown_operator
from onnx_autodiff.compiler.shapes.facts import (
    MOST_FOLLOWED,
    Facts,
    common,
    facts_of,
    input_facts,
    of_tensor,
    record,
    with_symbolic_data,
)
from onnx_autodiff.compiler.shapes.onnx_inference import ask_onnx
from onnx_autodiff.compiler.shapes.operators import SHAPE_RULES
from onnx_autodiff.compiler.shapes.sequences import by_position, mixed, sequence_of
from onnx_autodiff.compiler.shapes.sizes import Size, Sizes, unknown

Expansion = Callable[[ir.Node, Sequence[Facts | None]], list[Facts] | None]


def attribute_values(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.data.items()}


def constant_tensor(node: ir.Node | None) -> ir.TensorProtocol | None:
    """Return what a Constant node holds."""
    if node is None or not is_op(node, "Constant"):
        return None
    for name, value in attribute_values(node).items():
        if name == "value":
            tensor: ir.TensorProtocol = value
            return tensor
        if name.startswith(("value_int", "value_float")):
            return ir.Tensor(np.array(value, np.int64 if name.startswith("value_int") else np.float32))
    return None


def entered_at(graph: ir.Graph) -> int:
    """Return the logical time before any size inside `graph` was created."""
    moment: int = graph.meta["entered"]
    return moment


class Inference:
    def __init__(self, model: ir.Model, expand: Expansion = lambda node, inputs: None) -> None:
        """`expand` gives the facts of an operator that onnx does not know but that can be decomposed."""
        self._model, self._expand = model, expand

    def top(self) -> None:
        """Infer again for as long as that leads to more input axes being assumed equal."""
        graph = self._model.graph
        axes = [axis for value in graph.inputs for axis in axes_of(value)]
        firsts = None
        while firsts != (firsts := [axis.first for axis in axes]):
            self.graph(graph, [facts_of_input(value) for value in graph.inputs])

    def graph(self, graph: ir.Graph, inputs: Sequence[Facts], entered: int | None = None) -> None:
        graph.meta["entered"] = entered or sizes.now()
        for value in graph.initializers.values():
            if value.const_value is not None:
                record(value, of_tensor(value.const_value))
        for value, facts in zip(graph.inputs, inputs, strict=True):
            # An initializer that is also an input can be overridden, so its contents are not known.
            known = (
                facts_of(value).without_data() if value.is_initializer() and facts.shape is None else facts
            )
            record(value, with_symbolic_data(known))
        for node in graph:
            results = self.node(node, input_facts(node))
            for value, facts in zip(node.outputs, results, strict=True):
                record(value, facts)

    def node(self, node: ir.Node, inputs: Sequence[Facts | None]) -> list[Facts]:
        results = self._infer(node, inputs)
        if results is None:
            found = [of_unknown_operator(value, inputs) for value in node.outputs]
        else:
            results = [*results, *[Facts()] * len(node.outputs)]
            found = [completed(x, value, inputs) for value, x in zip(node.outputs, results, strict=False)]
        return [_with_cause(facts, node, inputs) for facts in found]

    def _infer(self, node: ir.Node, inputs: Sequence[Facts | None]) -> list[Facts] | None:
        if (tensor := constant_tensor(node)) is not None:
            return [of_tensor(tensor)]
        if run := bodies(node, self._model.functions):
            if is_op(node, "If"):
                return self._branches(run, inputs[0])
            return self._loop(node, run[0]) if run[0].graph in subgraphs(node) else self._call(run[0])
        if is_op(node, "SequenceMap"):
            return self._map(node.attributes["body"].as_graph(), [x or Facts() for x in inputs])
        attributes = attribute_values(node)
        results = self._own(node, inputs, attributes)
        # onnx has schemas for these operators, but infers little from most of them.
        if results is None and node.domain == "ai.onnx.ml":
            results = self._expand(node, inputs)
        if results is None and not subgraphs(node):
            results = ask_onnx(node, inputs, self._model.opset_imports.get(node.domain, 1))
        if results is None:
            return self._expand(node, inputs)
        shape = results[0].static_shape
        if (
            node.domain == ""
            and results[0].data is None
            and shape is not None
            and math.prod(shape) <= MOST_FOLLOWED
        ):
            data = contents.evaluate(node.op_type, inputs, attributes, results[0])
            results[0] = results[0] if data is None else replace(results[0], data=data)
        return results

    def _own(
        self, node: ir.Node, inputs: Sequence[Facts | None], attributes: dict[str, Any]
    ) -> list[Facts] | None:
        if operator_name(node) not in SHAPE_RULES:
            return None
        try:
            result = SHAPE_RULES[operator_name(node)](*inputs, **attributes)
        # A malformed node is for the runtime to report, if it is ever run.
        except (ArithmeticError, AttributeError, IndexError, StopIteration, TypeError, ValueError):
            return None
        return (
            [Facts(inputs[0].dtype if inputs[0] else None, result)] if isinstance(result, tuple) else result
        )

    def _call(self, body: Body) -> list[Facts]:
        self.graph(body.graph, [facts_of(outer) if outer else Facts() for outer, _ in body.inputs])
        return [facts_of(value) for value in body.graph.outputs]

    def _branches(self, branches: list[Body], condition: Facts | None) -> list[Facts]:
        results = [self._call(branch) for branch in branches]
        if condition is not None and condition.constant is not None:
            return results[0 if condition.constant.all() else 1]
        shared: dict[Sizes, Size] = {}
        return [common(alternatives, shared) for alternatives in zip(*results, strict=True)]

    def _map(self, body: ir.Graph, inputs: Sequence[Facts]) -> list[Facts]:
        """Return the facts of a SequenceMap. Its body is left with those that hold at every position."""

        def results(arguments: Sequence[Facts]) -> list[Facts]:
            self.graph(body, arguments)
            return [facts_of(value).without_data() for value in body.outputs]

        rows = [results(arguments) for arguments in by_position(inputs)]
        entered = sizes.now()
        anywhere = results([x.element() if x.containers else x for x in inputs])
        if rows:
            return [sequence_of(column) for column in zip(*rows, strict=True)]
        return [outside(facts.inside("sequence"), entered) for facts in anywhere]

    def _loop(self, node: ir.Node, body: Body) -> list[Facts]:
        """Return a loop's facts, as a fixed point: carried shapes are assumed constant, then weakened."""
        entered = sizes.now()
        scanned = [facts_of(outer) if outer else Facts() for outer, _ in body.inputs]
        axes = [axis for axis, _ in scan_layout(node, "input", len(scanned))]
        slices = [facts.without_axis(axis) for facts, axis in zip(scanned, axes, strict=True)]
        counters = [
            _counter(x, dtype) for x, dtype in zip(body.graph.inputs, _COUNTERS, strict=False) if not scanned
        ]
        states = [facts_of(state.initial).without_data() for state in body.carried]
        while True:
            self.graph(body.graph, [*counters, *states, *slices], entered)
            weakened = [
                _weakened(now, facts_of(s.next), entered) for now, s in zip(states, body.carried, strict=True)
            ]
            if all(new is old for new, old in zip(weakened, states, strict=True)):
                break
            states = weakened
        trips = _scan_length(scanned, axes) if scanned else _trip_count(node, body)
        body.graph.meta["trips"] = trips
        layout = scan_layout(node, "output", len(body.outputs))
        stacks = [
            stacked(node, inner, axis) for (_, inner), (axis, _) in zip(body.outputs, layout, strict=True)
        ]
        return [*(outside(state, entered) for state in states), *stacks]


def _with_cause(facts: Facts, node: ir.Node, inputs: Sequence[Facts | None]) -> Facts:
    if facts.lost_at or facts.containers or (facts.dtype is not None and facts.shape is not None):
        return facts
    earlier = next((x.lost_at for x in inputs if x is not None and x.lost_at), None)
    return replace(facts, lost_at=earlier or (describe(node) if node.name else None))


_COUNTERS = (ir.DataType.INT64, ir.DataType.BOOL)


def _counter(value: ir.Value, dtype: ir.DataType) -> Facts:
    """Return a Loop's iteration number or condition. onnxruntime gives it the rank that the body declares."""
    shape = (1,) if value.shape is not None and len(value.shape) == 1 else ()
    return Facts(dtype, shape, np.full(shape, unknown(), object) if dtype == ir.DataType.INT64 else None)


def _weakened(assumed: Facts, found: Facts, entered: int) -> Facts:
    """Return `assumed` itself if it also holds for the next iteration, and otherwise what holds for both."""
    if assumed.containers:
        joined = outside(mixed([assumed, found]), entered)
        settled = (joined.rank, joined.ragged, joined.empty) == (assumed.rank, assumed.ragged, assumed.empty)
        return assumed if settled else joined
    if assumed.shape is None:
        return assumed
    if found.shape is None or len(found.shape) != len(assumed.shape):
        return Facts(assumed.dtype, rank_varies=found.rank_varies or found.shape is not None)
    pairs = zip(assumed.shape, found.shape, strict=True)
    shape = tuple(a if sizes.born(a) > entered or are_equal(a, b) else unknown() for a, b in pairs)
    return assumed if shape == assumed.shape else Facts(assumed.dtype, shape)


def outside(facts: Facts, entered: int) -> Facts:
    """Return `facts` without the sizes that belong to one iteration."""
    if facts.shape is None:
        return facts
    varying = {i for i, size in enumerate(facts.shape) if sizes.born(size) > entered}
    shape = tuple(unknown() if i in varying else size for i, size in enumerate(facts.shape))
    ragged = facts.ragged | varying if "sequence" in facts.containers else facts.ragged
    return replace(facts, shape=shape, ragged=ragged)


def _scan_length(scanned: Sequence[Facts], axes: Sequence[int]) -> Size:
    return next(
        (facts.shape[axis] for facts, axis in zip(scanned, axes, strict=True) if facts.shape), unknown()
    )


def _trip_count(node: ir.Node, body: Body) -> Size:
    limit, start = [*node.inputs, None][:2]
    condition = source_through(body.graph.outputs[0])
    never_stops = condition is body.graph.inputs[1] or _is_true(condition)
    entries = None if limit is None else facts_of(limit).entries
    if entries and never_stops and (start is None or _is_true(start)):
        return sizes.maximum(entries[0], 0)
    return unknown()


def _is_true(value: ir.Value) -> bool:
    constant = facts_of(value).constant
    return constant is not None and bool(constant.all())


def stacked(loop: ir.Node, value: ir.Value, axis: int = 0) -> Facts:
    """Return the facts of `value`, from the body of a Loop or Scan, stacked over all iterations."""
    body, facts = loop.attributes["body"].as_graph(), facts_of(value)
    trips: Size = body.meta["trips"]
    if facts.shape is None:
        return Facts(facts.dtype)
    shape = list(outside(facts, entered_at(body)).shape or ())
    if loop.op_type == "Loop" and not sizes.non_negative(trips - 1):
        # After no iteration, onnxruntime gives 0 for each size that it could not infer by itself.
        shape = [
            sizes.derived("stacked", size, trips) if isinstance(size, sizes.Symbol) else size
            for size in shape
        ]
    return Facts(facts.dtype, tuple(shape)).with_axis(axis, trips)
