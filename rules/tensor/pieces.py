"""Sparse gradients, which are zero but for a small piece, as those of Gather and Slice are.

Adding many of them as dense tensors takes quadratic time. In coordinate (COO) format, they go into one
scatter.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr, prod, widened
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.graph.op_sets import IN_ORDER, source_through
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import Sizes
from onnx_autodiff.rules.tensor.index import scatter_elements
from onnx_autodiff.rules.tensor.slicing import STRIDED, entry


class Entries(NamedTuple):
    """A tensor in coordinate format: two vectors, with positions in the flattened tensor. They may repeat."""

    positions: Expr
    values: Expr


def placing(gradient: ir.Value) -> ir.Node | None:
    """Return the node that puts a piece among zeros, if `gradient` is its result, reshaped or cast."""
    node = source_of(gradient).producer()
    if node is None or not _pads_with_zeros(node):
        return None
    return node if all(facts_of(x).shape is not None for x in (*operands(node), piece_of(node))) else None


def source_of(value: ir.Value) -> ir.Value:
    return source_through(value, *IN_ORDER)


def _pads_with_zeros(node: ir.Node) -> bool:
    if is_op(node, "ScatterElements"):
        return node.attributes.get_string("reduction") == "add" and is_zeros(operands(node)[0])
    return "adds zeros" in node.meta or STRIDED in node.meta


def is_zeros(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or not is_op(node, "ConstantOfShape"):
        return False
    fill = node.attributes.get_tensor("value")
    return fill is None or not fill.numpy().any()


def piece_of(node: ir.Node) -> ir.Value:
    """Return what a node from `placing` puts among the zeros."""
    if is_op(node, "Gather"):
        return _inputs_of(operands(node)[0])[0]
    return operands(node)[0 if is_op(node, "Pad") else 2]


def piece_shape(node: ir.Node) -> Sizes:
    """Return the shape of the piece. A rule may have known more of it than inference does."""
    shape: Sizes = node.meta.get("adds zeros") or facts_of(piece_of(node)).shape or ()
    return shape


def _inputs_of(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    assert node is not None
    return operands(node)


def margins(op: Builder, pad: ir.Node, axis: int) -> tuple[Dim, Dim]:
    piece, pads = map(op.wrap, operands(pad))
    return entry(pads, axis), entry(pads, axis + piece.rank)


def entries(op: Builder, node: ir.Node, dtype: ir.DataType) -> Entries:
    """Return the entries that a node from `placing` sets."""
    piece = op.wrap(piece_of(node))
    shape = list(piece.shape)
    coordinates = [op.arange(size).unsqueeze(range(1, piece.rank - i)) for i, size in enumerate(shape)]
    axis = node.attributes.get_int("axis", 0) % piece.rank
    if is_op(node, "Pad"):
        for i in range(piece.rank):
            before, after = margins(op, node, i)
            coordinates[i], shape[i] = coordinates[i] + before, shape[i] + before + after
    elif is_op(node, "Gather"):
        zeros, indices, _ = _inputs_of(operands(node)[1])
        shape[axis] = op.wrap(zeros).shape[0]
        coordinates[axis] = op.wrap(indices).unsqueeze(range(1, piece.rank - axis))
    else:
        zeros, indices, _ = operands(node)
        shape = [entry(op.wrap(_inputs_of(zeros)[0]), i) for i in range(piece.rank)]
        coordinates[axis] = op.wrap(indices).cast(INT64) % shape[axis]
    offsets = [x * prod(shape[i + 1 :]) for i, x in enumerate(coordinates)]
    positions = functools.reduce(operator.add, offsets)
    return Entries(positions.reshape([-1]), piece.cast(dtype).reshape([-1]))


def dense(parts: Sequence[Entries], shape: Sequence[Dim]) -> Expr:
    """Return the sum of `parts`, as a tensor of this shape."""
    op, count = parts[0].values.op, prod(shape)
    positions, values = (op.concat(vectors) for vectors in zip(*parts, strict=True))
    if not isinstance(count, int):
        # Lists may be filled up with zeros at position 0, which an empty tensor lacks.
        kept = op.minimum(count, 1) * positions.shape[0]
        positions, values = positions.slice(0, 0, kept), values.slice(0, 0, kept)
    return scatter_elements(op.full([count], 0, widened(values).dtype), positions, values, 0).reshape(shape)
