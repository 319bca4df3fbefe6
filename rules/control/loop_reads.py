"""Sparse gradients for captures of which each iteration reads a small part: one scatter after the loop.

A dense gradient in every iteration would take quadratic time, so the backward body lists entries instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import gradient_type
from onnx_autodiff.compiler.autodiff.reverse import Backward
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import INT64, Builder, prod
from onnx_autodiff.compiler.graph.graphs import is_op, operands, prune, rewire, subgraphs
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of, record
from onnx_autodiff.compiler.shapes.inference import entered_at
from onnx_autodiff.compiler.shapes.sizes import Sizes, unknown
from onnx_autodiff.rules.control.subgraphs import editing
from onnx_autodiff.rules.tensor.index import zero_pad
from onnx_autodiff.rules.tensor.pieces import Entries, entries, is_zeros, piece_shape, placing, source_of
from onnx_autodiff.rules.tensor.slicing import LONGEST

# Along a shorter axis, a dense gradient costs little more than the part, and no memory per iteration.
_SHORTEST_AXIS = 32


class Part(NamedTuple):
    """Entries of a capture's gradient, as results of the backward body."""

    capture: ir.Value
    vectors: tuple[ir.Value, ...]
    # Whether every iteration lists as many.
    is_even: bool


def take_out_reads(op: Builder, backward: Backward, captured: Sequence[ir.Value]) -> list[Part]:
    """Replace the gradients of the captures that are only read in parts. `op` builds in `backward`."""
    body, parts, is_edited = backward.forward, [], False
    for capture in captured:
        gradient, dtype = backward.gradients.get(capture), gradient_type(facts_of(capture))
        if (
            gradient is None
            or dtype is None
            or not _is_read_in_parts(capture, body)
            or not _is_sparse(gradient)
        ):
            continue
        op.offer_sizes(op.wrap(backward.port(capture)))
        lists = [(x, _evened(op, x, bound, entered_at(body))) for x, bound in _listed(op, gradient, dtype)]
        is_edited = True
        # Uneven lists need a sequence. OpenVINO loads none, and trains only with this flag.
        if op.context.options.weights == "inputs" and not all(even for _, even in lists):
            continue
        del backward.gradients[capture]
        for found, even in lists:
            vectors = tuple(op.copy(x).value for x in even or found)
            backward.gradients.update(zip(vectors, vectors, strict=True))
            parts.append(Part(capture, vectors, even is not None))
    if is_edited:
        backward.prune()
        _drop_unread_results(backward.graph)
        backward.prune()
    return parts


def _is_read_in_parts(capture: ir.Value, body: ir.Graph) -> bool:
    """Return whether every read is of a part that moves with the iterations. `x[:i]` is not."""
    varying = set(body.inputs)

    def visit(graph: ir.Graph) -> bool:
        for node in graph:
            if not all(map(visit, subgraphs(node))):
                return False
            if capture in node.inputs and not (is_op(node, "Shape", "Size") or _moves(node, varying)):
                return False
            if not varying.isdisjoint(operands(node)):
                varying.update(node.outputs)
        return True

    return facts_of(capture).shape is not None and visit(body)


def _moves(read: ir.Node, varying: set[ir.Value]) -> bool:
    shape, indices = facts_of(operands(read)[0]).shape or (), operands(read)[1:]
    if is_op(read, "Gather", "GatherElements"):
        axes = [read.attributes.get_int("axis", 0)]
    elif is_op(read, "GatherND", "Slice"):
        given = [*read.inputs, None, None][3]
        known = None if given is None else facts_of(given).constant
        axes = list(range(len(shape)) if known is None else known.flat)
    else:
        return False
    is_long = any(not isinstance(size := shape[axis], int) or size >= _SHORTEST_AXIS for axis in axes)
    return is_long and 0 not in shape and varying.issuperset(indices[:2])


def _terms(gradient: ir.Value) -> Iterator[ir.Value]:
    """Yield what `gradient` is the sum of, without the zeros."""
    value = source_of(gradient)
    if (node := value.producer()) is not None and is_op(node, "Sum"):
        for operand in operands(node):
            yield from _terms(operand)
    elif not is_zeros(value):
        yield value


def _alternatives(value: ir.Value) -> list[tuple[ir.Graph, ir.Value]]:
    """Return each branch and its result, if `value` comes from an If."""
    node, index = value.producer(), value.index() or 0
    return [(x, x.outputs[index]) for x in subgraphs(node)] if node is not None and is_op(node, "If") else []


def _is_sparse(gradient: ir.Value) -> bool:
    return all(
        all(_is_sparse(x) for _, x in branches) if (branches := _alternatives(term)) else placing(term)
        for term in _terms(gradient)
    )


def _listed(op: Builder, gradient: ir.Value, dtype: ir.DataType) -> Iterator[tuple[Entries, Sizes]]:
    """Yield the entries of each term, and sizes whose product bounds their number."""
    for term in _terms(gradient):
        if (node := placing(term)) is not None:
            shape, longest = piece_shape(node), node.meta.get(LONGEST, {})
            yield entries(op, node, dtype), tuple(longest.get(i, size) for i, size in enumerate(shape))
        for branch, result in _alternatives(term):
            for found, bound in _listed(editing(op.context, branch), result, dtype):
                yield _handed_out(op, term, branch, found), bound


def _handed_out(op: Builder, result: ir.Value, branch: ir.Graph, found: Entries) -> Entries:
    """Return `found` as further outputs of the If that gives `result`.

    The other branch lists one zero, because OpenVINO pads an empty result wrongly.
    """
    node = result.producer()
    assert node is not None
    for x in found:
        facts = Facts(x.dtype, (unknown(),))
        for graph in subgraphs(node):
            inside = editing(op.context, graph)
            vector = inside.wrap(x.value) if graph is branch else inside.full([1], 0, x.dtype)
            control_flow.declare_numbers(control_flow.add_output(inside, vector), facts)
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = op.context.names.fresh(f"{node.name}/entries")
        record(node.outputs[-1], facts)
    return Entries(*map(op.wrap, node.outputs[-2:]))


def _evened(op: Builder, found: Entries, bound: Sizes, entered: int) -> Entries | None:
    """Return `found` with as many entries in every iteration, if that is possible."""
    if found.values.facts.shape_fixed_before(entered):
        return found
    facts = Facts(INT64, bound)
    if not facts.shape_fixed_before(entered) or (shape := op.offered_shape(facts)) is None:
        return None
    missing = prod(shape) - found.values.shape[0]
    return Entries(*(zero_pad(x, {0: (0, missing)}).sized([prod(shape)]) for x in found))


def _drop_unread_results(graph: ir.Graph) -> None:
    """Remove the unread outputs of each If, which would otherwise still build the dense gradient."""
    for node in list(graph):
        if not is_op(node, "If"):
            continue
        read = [i for i, value in enumerate(node.outputs) if value.uses() or value.is_graph_output()]
        for branch in subgraphs(node):
            branch.outputs[:] = [branch.outputs[i] for i in read]
            prune(branch)
            _drop_unread_results(branch)
            prune(branch)
        rewire(node, node.inputs, [node.outputs[i] for i in read])
