"""Sequences and optionals. compiler/build/containers.py says what their gradients look like."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Composite, Grads, Rule, composite, decomposition, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.containers import zero_container
from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr
from onnx_autodiff.compiler.build.pattern import ops
from onnx_autodiff.compiler.graph.graphs import operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sequences import by_position

# Beyond this, one value for each part would swell the graph.
_MOST_PARTS = 256
_UNPACKED = ops.SequenceAt(ops.SequenceConstruct(...), ...)


@vjp("Optional", "OptionalGetElement")
def optional(s: Site, g: Expr, x: Expr, **declaration: Any) -> Grads:
    yield x, g


@vjp("SequenceConstruct")
def construct(s: Site, g: Expr, *tensors: Expr) -> Grads:
    for position, x in enumerate(tensors):
        yield x, s.op.SequenceAt(g, position)


@vjp("SequenceAt")
def at(s: Site, g: Expr, sequence: Expr, position: Expr) -> Grads:
    index = _from_front(position, sequence)
    yield sequence, s.op.SequenceInsert(s.op.SequenceErase(zero_container(sequence), index), g, index)


@composite("SequenceAt")
def at_known_position(node: ir.Node) -> Composite | None:
    """Match a tensor that goes into a sequence and straight out again, which needs no sequence of zeros."""
    found, position = _UNPACKED.match(node.outputs[0]), facts_of(operands(node)[1]).constant
    if found is None or position is None:
        return None
    tensors, index = found.nodes[-1].inputs, int(position.flat[0])
    valid = -len(tensors) <= index < len(tensors)
    return Composite(Rule(_pass_to_one), tensors, found.nodes, {"index": index}) if valid else None


def _pass_to_one(s: Site, g: Expr, *tensors: Expr, index: int) -> Grads:
    yield tensors[index], g


@vjp("SequenceInsert")
def insert(s: Site, g: Expr, sequence: Expr, tensor: Expr, position: Expr | None = None) -> Grads:
    index = s.op.constant(-1) if position is None else _scalar(position)
    if position is not None:
        # A negative position counted from the end of a sequence that was one shorter.
        index = index - (index < 0).cast(INT64)
    yield sequence, s.op.SequenceErase(g, index)
    yield tensor, s.op.SequenceAt(g, index)


@vjp("SequenceErase")
def erase(s: Site, g: Expr, sequence: Expr, position: Expr | None = None) -> Grads:
    index = _from_front(s.op.constant(-1) if position is None else position, sequence)
    yield sequence, s.op.SequenceInsert(g, s.op.zeros_like(s.op.SequenceAt(sequence, index)), index)


def _scalar(position: Expr) -> Expr:
    return position.reshape([]).cast(INT64)


def _from_front(position: Expr, sequence: Expr) -> Expr:
    return _scalar(position) % sequence.op.SequenceLength(sequence)


@decomposition("SplitToSequence")
def split_into_known_parts(
    op: Builder, node: ir.Node, x: Expr, split: Expr | None = None, *, axis: int = 0, keepdims: int = 1
) -> Expr | None:
    if split is not None and not keepdims and split.rank == 0 and split.ints in (None, [1]):
        # The standard ignores `keepdims` here. onnxruntime does not, and PyTorch's unbind relies on that.
        return op.SplitToSequence(x, axis=axis, keepdims=0)
    sizes = _part_sizes(x, split, axis)
    if not sizes or len(sizes) > _MOST_PARTS:
        return None
    parts = op.multi("Split", len(sizes), x, sizes, axis=axis)
    return op.SequenceConstruct(
        *(part.squeeze(axis) if split is None and not keepdims else part for part in parts)
    )


def _part_sizes(x: Expr, split: Expr | None, axis: int) -> Sequence[int] | None:
    given = [1] if split is None else split.ints
    if given is None or (split is not None and split.rank == 1):
        return given
    size, step = x.facts.shape[axis] if x.facts.shape else None, given[0]
    if not isinstance(size, int) or not 0 < size <= step * _MOST_PARTS:
        return None
    return [min(step, size - start) for start in range(0, size, step)]


@vjp("SplitToSequence")
def split_to_sequence(
    s: Site, g: Expr, x: Expr, split: Expr | None = None, *, axis: int = 0, keepdims: int = 1
) -> Grads:
    def joined() -> list[Expr]:
        return [s.op.ConcatFromSequence(g, axis=axis, new_axis=int(split is None and not keepdims))]

    # An axis of size 0 gives no parts, and those cannot be joined.
    yield x, control_flow.branch(s.op, s.op.SequenceLength(g) > 0, joined, lambda: [s.op.zeros_like(x)])[0]


@vjp("ConcatFromSequence")
def concat_from_sequence(s: Site, g: Expr, sequence: Expr, *, axis: int, new_axis: int = 0) -> Grads:
    op = s.op
    if new_axis:
        yield sequence, op.SplitToSequence(g, axis=axis, keepdims=0)
        return

    def measure(index: Expr, _: list[Expr]) -> control_flow.Step:
        return [], [op.Shape(op.SequenceAt(sequence, index)).take(axis)]

    _, (sizes,) = control_flow.loop(op, op.SequenceLength(sequence), [], measure)
    yield sequence, op.SplitToSequence(g, sizes, axis=axis)


@decomposition("SequenceMap")
def sequence_map(op: Builder, node: ir.Node, *inputs: Expr, body: ir.Graph) -> list[Expr]:
    # The standard's function body holds a copy of `body` that has lost its captures.

    def results_at(position: Dim) -> list[Expr | None]:
        items = [op.SequenceAt(x, position) if x.facts.containers else x for x in inputs]
        return op.inline(body, dict(zip(body.inputs, items, strict=True)), infer=True)

    def step(index: Expr, lists: list[Expr]) -> control_flow.Step:
        return [op.SequenceInsert(*pair) for pair in zip(lists, results_at(index), strict=True)], []

    # Written out, each copy of the body knows the rank of its own tensor.
    if 0 < (count := len(by_position([x.facts for x in inputs]))) <= _MOST_PARTS:
        return [op.SequenceConstruct(*column) for column in zip(*map(results_at, range(count)), strict=True)]
    types = [
        inner.dtype or op.wrap(outer).dtype for inner, outer in zip(body.outputs, node.outputs, strict=True)
    ]
    return control_flow.loop(
        op, op.SequenceLength(inputs[0]), [op.SequenceEmpty(dtype=x) for x in types], step
    )[0]
