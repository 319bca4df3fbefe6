"""Follows axes back to the model's inputs, to see which of them hold a sequence, and which a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op, subgraphs
from onnx_autodiff.compiler.graph.op_sets import COPYING, IN_ORDER, RESHAPES, source_through
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, Sizes, product

RECURRENT = ("RNN", "LSTM", "GRU")
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min", "Pow", "Where", "Concat")
# These may put an axis elsewhere, or read only a shape.
_OPAQUE = ("Einsum", "GatherND", "NonZero", "Shape", "ConstantOfShape", "Loop", "Scan")
# Those that a state passes through on its way from an input to its layer.
_MOVING = (*COPYING, "Concat")


class Axis(NamedTuple):
    value: ir.Value
    position: int
    # Where a reshape has merged it with the axes behind it, or split it: its size before that.
    size: Size | None = None


def sequences_first(graph: ir.Graph) -> dict[ir.Value, ir.Node]:
    """Return the inputs whose axis 0 a node takes for time, each with such a node, recurrent if possible."""
    found: dict[ir.Value, ir.Node] = {}
    seen: set[Axis] = set()
    initial = _initial_values(graph)
    for node in sorted(graph.all_nodes(), key=lambda node: not is_op(node, *RECURRENT)):
        for axis in _sequence_axes(node):
            for value, index in _origins(graph, axis, seen, initial):
                if index == 0 and _shape(value)[0] != 1:
                    found.setdefault(value, node)
    return found


def initial_states(graph: ir.Graph) -> dict[ir.Value, int]:
    """Return the inputs that are a recurrent layer's initial state, each with its batch axis."""
    found: dict[ir.Value, int] = {}
    for node in graph.all_nodes():
        for state in filter(None, node.inputs[5:7] if is_op(node, *RECURRENT) else ()):
            batch = Axis(state, 1 - node.attributes.get_int("layout", 0))
            found.update(_origins(graph, batch, set(), {}, through=_MOVING))
    return found


def _initial_values(graph: ir.Graph) -> dict[ir.Value, ir.Value | None]:
    """Return what each input of a Loop's body starts as."""
    loops = [node for node in graph.all_nodes() if is_op(node, "Loop")]
    return {x: y for loop in loops for x, y in zip(subgraphs(loop)[0].inputs, loop.inputs, strict=False)}


def _sequence_axes(node: ir.Node) -> Iterator[Axis]:
    """Yield the axes whose entries affect each other in this node, as the steps of a sequence do."""
    inputs, attributes = node.inputs, node.attributes
    if is_op(node, *RECURRENT) and inputs[0] is not None:
        yield Axis(inputs[0], attributes.get_int("layout", 0))
    elif is_op(node, "Attention") and inputs[1] is not None:
        yield Axis(inputs[1], -2)
    elif is_op(node, "Softmax") and _weighs_values(node.outputs[0]):
        yield Axis(node.outputs[0], attributes.get_int("axis", -1))
    elif is_op(node, "Conv", "ConvTranspose") and inputs[0] is not None:
        yield from (Axis(inputs[0], index) for index in range(2, len(_shape(inputs[0]))))
    elif is_op(node, "Scan"):
        count = attributes.get_int("num_scan_inputs", 0)
        if any(_is_float(state) for state in inputs[:-count]):
            indices = attributes.get_ints("scan_input_axes", [0] * count)
            yield from (Axis(x, i) for x, i in zip(inputs[-count:], indices, strict=False) if x is not None)
    elif is_op(node, "Gather", "Slice", "Split") and inputs[0] is not None and _takes_steps(node):
        pairs = enumerate(zip(_shape(inputs[0]), _shape(node.outputs[0]), strict=False))
        sliced = [index for index, (size, part) in pairs if part == 1 != size]
        yield from (
            Axis(inputs[0], i) for i in (sliced if is_op(node, "Slice") else [attributes.get_int("axis", 0)])
        )


def _weighs_values(weights: ir.Value) -> bool:
    """Return whether the result of a softmax is that of an attention."""
    return any(
        position == 0
        and (is_op(node, "MatMul") or (is_op(node, *IN_ORDER, "Dropout") and _weighs_values(node.outputs[0])))
        for node, position in weights.uses()
    )


def _takes_steps(node: ir.Node) -> bool:
    """Return whether `node` reads the steps of a recurrence: in a loop that carries floats, or unrolled."""
    if is_op(node, "Split"):
        return len(node.outputs) > 2
    data, index = node.inputs[:2]
    if data is None or index is None or not _is_float(data) or facts_of(index).shape not in ((), (1,)):
        return False
    if facts_of(index).constant is not None:
        return sum(is_op(reader, node.op_type) for reader in data.consumers()) > 1
    body = node.graph
    if body is None or "trips" not in body.meta:
        return False
    carried = zip(body.inputs[2:], body.outputs[1:], strict=False)
    return any(_is_float(now) and source_through(following) is not now for now, following in carried)


def _origins(
    graph: ir.Graph,
    start: Axis,
    seen: set[Axis],
    initial: Mapping[ir.Value, ir.Value | None],
    through: tuple[str, ...] | None = None,
) -> Iterator[tuple[ir.Value, int]]:
    """Yield the axes of the graph's inputs that `start` comes from."""
    pending = [start]
    while pending:
        value, index, size = pending.pop()
        rank = len(_shape(value))
        if not -rank <= index < rank or (axis := Axis(value, index % rank, size)) in seen:
            continue
        seen.add(axis)
        node = value.producer()
        if (outer := initial.get(value)) is not None:
            pending.append(axis._replace(value=outer))
        elif node is None and size is None and value.graph is graph and not value.is_initializer():
            yield value, axis.position
        elif node is not None and not node.domain and (through is None or node.op_type in through):
            pending += _before(node, axis)


def _before(node: ir.Node, axis: Axis) -> Iterator[Axis]:
    """Yield the same axis in the node's operands. Where that is in doubt, there is none."""
    value, index, size = axis
    rank, attributes = len(_shape(value)), node.attributes
    if is_op(node, "If"):
        yield from (Axis(branch.outputs[value.index() or 0], index, size) for branch in subgraphs(node))
        return
    if not node.inputs or (first := node.inputs[0]) is None or is_op(node, *_OPAQUE):
        return
    if is_op(node, "Transpose"):
        yield Axis(first, attributes.get_ints("perm", range(rank)[::-1])[index], size)
    elif is_op(node, *RESHAPES):
        yield from _before_reshape(first, axis)
    elif is_op(node, "Gather") and (indices := node.inputs[1]) is not None and _shape(first):
        start, count = attributes.get_int("axis", 0) % len(_shape(first)), len(_shape(indices))
        if start <= index < start + count:
            yield Axis(indices, index - start, size)
        else:
            yield Axis(first, index if index < start else index - count + 1, size)
    elif is_op(node, "MatMul", "Gemm") and (second := node.inputs[1]) is not None:
        if min(len(_shape(first)), len(_shape(second))) < 2:
            return
        if index != rank - 1:
            yield Axis(first, 1 if attributes.get_int("transA", 0) else index - rank, size)
        if index != rank - 2:
            yield Axis(second, 0 if attributes.get_int("transB", 0) else index - rank, size)
    elif is_op(node, *_BROADCASTING):
        for operand in filter(None, node.inputs):
            if len(_shape(operand)) >= rank - index and _shape(operand)[index - rank] != 1:
                yield Axis(operand, index - rank, size)
    elif len(_shape(first)) == rank and not is_op(node, *RECURRENT):
        yield Axis(first, index, size)


def _before_reshape(operand: ir.Value, axis: Axis) -> Iterator[Axis]:
    """Yield the axis that has as many entries in front of it."""
    before, after = _shape(operand), _shape(axis.value)
    size = after[axis.position] if axis.size is None else axis.size
    leading = product(after[: axis.position])
    found = [i for i, n in enumerate(before) if product(before[:i]) == leading and (n == 1) == (size == 1)]
    if size == 1:  # Axes of 1 beside each other cannot be told apart. A batch is the last of them.
        found = found[-1:]
    for index in found[:1]:
        # Tracing may leave the example's length where a dynamic axis belongs.
        is_traced = isinstance(size, int) and not isinstance(before[index], int)
        is_intact = before[index] == size or (is_traced and facts_of(axis.value).static_shape is None)
        yield Axis(operand, index, None if is_intact else size)


def _shape(value: ir.Value) -> Sizes:
    facts = facts_of(value)
    return () if facts.containers else facts.shape or ()


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and (dtype := facts_of(value).dtype) is not None and dtype.is_floating_point()
