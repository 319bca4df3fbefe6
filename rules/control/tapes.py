"""Tapes: how a Loop or a Scan saves a value of its body from every iteration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph.graphs import is_op, rewire
from onnx_autodiff.compiler.graph.ports import loop_body, scan_layout
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of, record
from onnx_autodiff.compiler.shapes.inference import entered_at, stacked
from onnx_autodiff.compiler.shapes.sizes import unknown
from onnx_autodiff.rules.control.subgraphs import editing, output_index, shape_inside

# On a SequenceInsert of `appended`, until the loop is cut into chunks.
APPENDS = "autodiff.appends"


@dataclass(frozen=True)
class Stack:
    """A tensor with one slice for each iteration: in their order, or with direction 1 against it."""

    tensor: Expr
    axis: int = 0
    direction: int = 0

    def __call__(self, iteration: Expr) -> Expr:
        return self.tensor.take(iteration, self.axis)


# From an iteration's number to what a value was in that iteration.
Tape = Callable[[Expr], Expr]


def can_be_stacked(value: ir.Value, body: ir.Graph) -> bool:
    return facts_of(value).shape_fixed_before(entered_at(body))


def tape(s: Site, value: ir.Value) -> Tape:
    body = loop_body(s.node)
    first_stacked = len(body.graph.outputs) - len(body.outputs)
    index = output_index(s.context, body.graph, value, start=first_stacked)
    if index is not None:
        position = index - first_stacked
        axis, direction = scan_layout(s.node, "output", len(body.outputs))[position]
        return Stack(s.output(len(body.carried) + position, stacked(s.node, value, axis)), axis, direction)
    if can_be_stacked(value, body.graph) or (is_op(s.node, "Scan") and _is_state(s, value)):
        return _new_stack(s, value)
    if is_op(s.node, "Scan") or facts_of(value).containers not in ((), ("sequence",)):
        raise Unsupported(f"'{value.name}' has to be kept from every iteration, but changes its shape")
    listed = body.graph.meta.setdefault("listed", {})
    if value not in listed:
        listed[value] = _add_list(s, value)
    entries, bounds = s.read(listed[value][0]), listed[value][1]
    if _is_ragged(value):
        shapes = tape(s, shape_inside(s.context, body.graph, value))
        assert isinstance(shapes, Stack)
        return _ragged_tape(joined(entries), shapes.tensor)
    if bounds is None:
        return lambda iteration: s.op.SequenceAt(entries, iteration)
    spans = tape(s, bounds)
    return lambda iteration: _part_of(entries, spans(iteration))


def _is_ragged(value: ir.Value) -> bool:
    """Return whether `value` keeps its rank, so that its shapes can be stacked beside its flat entries."""
    return not facts_of(value).containers and facts_of(value).shape is not None


def _ragged_tape(flat: Expr, shapes: Expr) -> Tape:
    lengths = shapes.reduce("ReduceProd", 1)
    ends = flat.op.CumSum(lengths, 0)
    starts = ends - lengths
    return lambda i: flat.slice(0, starts.take(i), ends.take(i)).reshape(shapes.take(i))


def empty_list(op: Builder, dtype: ir.DataType) -> Expr:
    """Return a sequence for a Loop to carry, which collects vectors of any lengths.

    Only `joined` may read it.
    """
    return op.SequenceConstruct(op.full([0], 0, dtype))


def appended(vectors: Expr, x: Expr) -> Expr:
    longer = x.op.SequenceInsert(vectors, x.reshape([-1]))
    node = longer.value.producer()
    assert node is not None
    node.metadata_props[APPENDS] = "true"
    return longer


def joined(vectors: Expr) -> Expr:
    flat = vectors.op.ConcatFromSequence(vectors, axis=0)
    return flat.op.known_as(flat, Facts(vectors.dtype, (unknown(),)))


def _is_state(s: Site, value: ir.Value) -> bool:
    origin = s.context.effects.origin
    return any(origin(value) in (state.current, origin(state.next)) for state in loop_body(s.node).carried)


def _new_stack(s: Site, value: ir.Value) -> Stack:
    node, op = s.node, editing(s.context, loop_body(s.node).graph)
    control_flow.add_output(op, op.wrap(value))
    for name in "scan_output_axes", "scan_output_directions":
        if name in node.attributes:
            node.attributes.add(ir.AttrInt64s(name, [*node.attributes[name].as_ints(), 0]))
    return Stack(s.saved(len(node.outputs), value, stacked(node, value)))


def _add_list(s: Site, value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Carry a sequence that collects `value`. onnxruntime copies it in each iteration, so stacks come first.

    Sequences do not nest, so one is collected entry by entry, and the second result holds its bounds.
    """
    node, body = s.node, loop_body(s.node)
    op, count = editing(s.context, body.graph), len(body.carried)
    x, bounds = op.wrap(value), None
    facts = Facts(x.dtype, containers=("sequence",))
    before = op.placeholder(f"{value.name}/tape", facts)
    if x.facts.containers:
        after = _extended(op, before, x, 0, op.SequenceLength(x))
        bounds = op.pack([op.SequenceLength(before), op.SequenceLength(x)]).value
    else:
        after = appended(before, x) if _is_ragged(value) else op.SequenceInsert(before, x)
    body.graph.inputs.append(control_flow.declare_numbers(before.value, facts))
    control_flow.add_output(op, after)
    body.graph.outputs.insert(1 + count, body.graph.outputs.pop())

    outer = Builder(s.context, prefix=f"{node.name}/saved")
    empty, final = (
        empty_list(outer, x.dtype) if _is_ragged(value) else outer.SequenceEmpty(dtype=x.dtype),
        ir.Value(name=s.context.names.fresh(f"{node.name}/tape")),
    )
    record(final, facts)
    node.prepend(outer.release())
    inputs = [*node.inputs, *[None] * (2 - len(node.inputs)), empty.value]
    s.node = rewire(node, inputs, [*node.outputs[:count], final, *node.outputs[count:]])
    return final, bounds


def _part_of(entries: Expr, span: Expr) -> Expr:
    op = entries.op
    return _extended(op, op.SequenceEmpty(dtype=entries.dtype), entries, span.take(0), span.take(1))


def _extended(op: Builder, target: Expr, source: Expr, start: Expr | int, count: Expr) -> Expr:
    def step(index: Expr, grown: list[Expr]) -> control_flow.Step:
        return [op.SequenceInsert(grown[0], op.SequenceAt(source, index + start))], []

    return control_flow.loop(op, count, [target], step)[0][0]
