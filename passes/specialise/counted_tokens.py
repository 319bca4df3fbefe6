"""Runs the last token-wise layers only on the tokens that count: those with a label, or the pooled one."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, operands, redirect
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.head.added_head import ONE_TOKEN
from onnx_autodiff.passes.specialise.chunked_head import FEWEST_CHUNKED, chunked_total
from onnx_autodiff.passes.specialise.tokenwise import (
    PRODUCTS,
    Packed,
    read_shapes_from,
    serving_only,
    take_tokens,
    token_operands,
)
from onnx_autodiff.training.losses.prediction import LabelledSum


@dataclass(frozen=True)
class Tail:
    """Token-wise layers of whose result `reader` takes some tokens, and nothing else reads any."""

    reader: ir.Node
    nodes: Sequence[ir.Node]
    labelled: LabelledSum | None = None

    @property
    def inputs(self) -> list[ir.Value]:
        read = (x for node in self.nodes for x in token_operands(node) or ())
        return list(dict.fromkeys(x for x in read if x.producer() not in self.nodes))


def find_tails(live: Sequence[ir.Node], sums: Sequence[LabelledSum]) -> list[Tail]:
    """Return the tails among the `live` nodes that hold a matrix product."""
    readers = {x.picked.producer(): x for x in sums if facts_of(x.picked).rank == 3}
    tails = [
        Tail(node, _layers_before(node, live), readers.get(node))
        for node in live
        if node in readers or _pooled_operand(node) is not None
    ]
    return [x for x in tails if any(node.op_type in PRODUCTS for node in x.nodes)]


def _layers_before(reader: ir.Node, live: Sequence[ir.Node]) -> list[ir.Node]:
    nodes = serving_only(reader, _pooled_operand(reader) or 0, live)
    if not is_op(reader, "MatMul"):
        return nodes
    # A product picks tokens only from tensors of its own type.
    dtype = facts_of(reader.outputs[0]).dtype
    return [x for x in nodes if all(facts_of(y).dtype == dtype for y in token_operands(x) or ())]


def shorten(context: Context, tail: Tail, varied: Collection[ir.Value]) -> None:
    """`varied` holds the values that depend on a trained weight."""
    op = Builder(context, prefix="counted")
    read_shapes_from(context, tail.inputs[0], tail.nodes)
    if tail.labelled is None:
        _pool_early(op, tail)
    else:
        _on_labelled_tokens(op, tail, tail.labelled, varied)


def _pooled_operand(node: ir.Node) -> int | None:
    """The input of which the node takes one token for each example."""
    if is_op(node, "MatMul") and str(node.name).startswith(ONE_TOKEN):
        return 1
    if (
        is_op(node, "Gather")
        and facts_of(operands(node)[0]).rank == 3
        and node.attributes.get_int("axis") == 1
    ):
        return 0 if facts_of(operands(node)[1]).static_shape in ((), (1,)) else None
    return None


def _pool_early(op: Builder, tail: Tail) -> None:
    reader = tail.reader
    first, second = map(op.wrap, operands(reader))
    is_gather = is_op(reader, "Gather")
    packed = Packed(lambda x: x.take(second.reshape([1]), 1) if is_gather else first @ x)
    for node in tail.nodes:
        packed.copy(op, node)
    token = packed.read(op, (first if is_gather else second).value)
    redirect(reader.outputs[0], (token.squeeze(1) if is_gather and not second.rank else token).value)
    reader.prepend(op.release())


def _on_labelled_tokens(op: Builder, tail: Tail, labelled: LabelledSum, varied: Collection[ir.Value]) -> None:
    weights, (log_p, labels) = op.wrap(labelled.weights), map(op.wrap, operands(tail.reader))
    places = op.NonZero(~weights.reshape([-1]).equals(0))
    packed, classes = Packed(functools.partial(take_tokens, places=places)), log_p.shape[2]
    is_wide = isinstance(classes, int) and classes >= FEWEST_CHUNKED and log_p.dtype == FLOAT
    head = [x for x in tail.nodes if is_wide and (facts_of(x.outputs[0]).shape or ())[-1] == classes]
    assert isinstance(op.context, Context)
    if not _can_be_chunked(op.context, head, tail.nodes):
        head = []
    for node in tail.nodes:
        if node not in head:
            packed.copy(op, node)

    def weighted_sum(part: Packed) -> Expr:
        for node in head:
            part.copy(op, node)
        with op.serving(f"{labels.value.name}/label_out_of_range"):
            picked = op.GatherElements(part.read(op, log_p.value), part.read(op, labels.value), axis=2)
        return (part.read(op, weights.value) * picked).sum()

    if head:
        tokens = [*Tail(tail.reader, head).inputs, labels.value, weights.value]
        shared = [x for node in head for x in operands(node) if x not in (token_operands(node) or ())]
        total = chunked_total(op, {x: packed.read(op, x) for x in tokens}, shared, varied, weighted_sum)
    else:
        total = weighted_sum(packed)
    redirect(labelled.total, total.value)
    producer = labelled.total.producer()
    assert producer is not None
    producer.prepend(op.release())


def _can_be_chunked(context: Context, head: Sequence[ir.Node], tail: Sequence[ir.Node]) -> bool:
    """Its gradient is built before lowering, so it needs rules. And no narrower layer may follow it."""
    later = {use for node in head for use in node.successors()}.intersection(tail)
    return later.issubset(head) and all(context.rule_for(node) is not None for node in head)
