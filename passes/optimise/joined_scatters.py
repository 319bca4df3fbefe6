"""Adds the gradients of many reads from one tensor in one node, as in an unrolled recurrence.

Each is a small piece among zeros. Summed as whole tensors, they take quadratic time and memory.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Dim, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, product
from onnx_autodiff.passes.base.results import TrainingModel
from onnx_autodiff.passes.optimise.rewriting import rewrite
from onnx_autodiff.rules.tensor.index import zero_pad
from onnx_autodiff.rules.tensor.pieces import dense, entries, margins, piece_of, piece_shape, placing

# A scatter costs about this many additions for each entry.
_SCATTER_COST = 8
_FEWEST_PIECES = 8


def join_pieces(training: TrainingModel) -> None:
    rewrite(training, _joined, "Sum")


def _joined(op: Builder, node: ir.Node) -> Expr | None:
    terms, total = operands(node), facts_of(node.outputs[0])
    if len(terms) < _FEWEST_PIECES or total.shape is None or total.dtype is None:
        return None
    pieces = {i: found for i, term in enumerate(terms) if (found := placing(term)) and _is_small(found)}
    if len(pieces) < _FEWEST_PIECES or any(found.graph is not node.graph for found in pieces.values()):
        return None
    shape = _shape(op, node, terms[next(iter(pieces))])
    is_direct = all(found.outputs[0] is terms[i] for i, found in pieces.items())
    result = _side_by_side(op, list(pieces.values())) if is_direct else None
    if result is None:
        result = dense([entries(op, found, total.dtype) for found in pieces.values()], shape)
    others = [op.wrap(term) for i, term in enumerate(terms) if i not in pieces]
    return op.Sum(result, *others) if others else result


def _shape(op: Builder, node: ir.Node, term: ir.Value) -> Sequence[Dim]:
    """The shape of the sum. Reading a dynamic one keeps a single whole term."""
    return op.wrap(term).shaped_as(op.wrap(node.outputs[0])).shape


def _is_small(node: ir.Node) -> bool:
    """Whether the piece may be a small share of the result. That of a stencil's shifted slice is not."""
    piece, whole = piece_shape(node), facts_of(node.outputs[0]).shape
    pairs = list(zip(piece, whole or (), strict=False))
    differing = [pair for pair in pairs if pair[0] != pair[1]]
    part, full = (product(pair[side] for pair in differing) for side in (0, 1))
    return (
        whole is None or not (isinstance(part, int) and isinstance(full, int)) or part * _SCATTER_COST <= full
    )


def _side_by_side(op: Builder, nodes: Sequence[ir.Node]) -> Expr | None:
    """One Concat, if the pieces lie at known places along one axis and do not overlap."""
    if not all(is_op(node, "Pad") for node in nodes):
        return None
    starts: dict[int, list[tuple[Size, ir.Node]]] = defaultdict(list)
    for node in nodes:
        pads = facts_of(operands(node)[1]).entries
        if pads is None:
            return None
        rank = len(pads) // 2
        for axis in range(rank):
            if pads[axis] != 0 or pads[axis + rank] != 0:
                starts[axis].append((pads[axis], node))
    if len(starts) != 1:
        return None
    ((axis, placed),) = starts.items()
    spans = []
    for start, node in placed:
        length = piece_shape(node)[axis]
        if not (isinstance(start, int) and isinstance(length, int)):
            return None
        spans.append((start, start + length, node))
    spans.sort(key=lambda span: span[:2])
    gaps = [spans[0][0], *(later[0] - earlier[1] for earlier, later in itertools.pairwise(spans))]
    if min(gaps) < 0 or len(spans) < len(nodes):
        return None
    parts = [zero_pad(op.wrap(piece_of(x[2])), {axis: (gap, 0)}) for x, gap in zip(spans, gaps, strict=True)]
    return zero_pad(op.concat(parts, axis), {axis: (0, margins(op, spans[-1][2], axis)[1])})
