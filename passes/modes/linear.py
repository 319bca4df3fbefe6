"""The tangents of linear and bilinear operators, which are those operators again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import carries_gradient, gradient_type
from onnx_autodiff.compiler.autodiff.summation import zeros
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.graph.op_sets import COPYING
from onnx_autodiff.compiler.shapes.facts import facts_of

# In all their float operands together.
_LINEAR = (
    *(*COPYING, "AveragePool", "Col2Im", "Compress", "Concat", "CumSum", "DepthToSpace", "DFT"),
    *("GatherElements", "GatherND", "GlobalAveragePool", "Pad", "ReduceMean", "ReduceSum"),
    *("ReverseSequence", "SpaceToDepth", "Trilu"),
    *("ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert"),
    "SplitToSequence",
)
# A product of the first two operands, plus any third.
_BILINEAR = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def linear_tangents(op: Builder, node: ir.Node, tangents: Mapping[ir.Value, Expr]) -> list[Expr] | None:
    """Return a tangent for each output, or None if the node is of another kind."""
    ports = [x for x in (*node.inputs, *node.outputs) if x is not None and carries_gradient(x)]
    if any(x.dtype != gradient_type(x) or "optional" in x.containers for x in map(facts_of, ports)):
        return None
    given = [None if x is None else op.wrap(x) for x in node.inputs]
    moved = [None if x is None else tangents.get(x) for x in node.inputs]
    if is_op(node, *_LINEAR) or _is_linear_scatter(node):
        filled = (
            x if x is None or not carries_gradient(x.value) else zeros(x) if t is None else t
            for x, t in zip(given, moved, strict=True)
        )
        return _again(op, node, list(filled))
    if not is_op(node, *_BILINEAR) or moved[:2] == [None, None]:
        return None
    (a, b, *_), (ta, tb, *tc) = given, moved
    first, *second = [pair for pair in ((ta, b), (a, tb)) if None not in pair]
    (total,) = _again(op, node, [*first, *tc])
    return [total + _again(op, node, second[0])[0] if second else total]


def _is_linear_scatter(node: ir.Node) -> bool:
    is_scatter = is_op(node, "ScatterElements", "ScatterND")
    return is_scatter and node.attributes.get_string("reduction", "none") in ("none", "add")


def _again(op: Builder, node: ir.Node, inputs: Sequence[Expr | None]) -> list[Expr]:
    values = [None if x is None else x.value for x in inputs]
    copy = ir.Node("", node.op_type, values, node.attributes.values(), num_outputs=len(node.outputs))
    return op.append(copy, [facts_of(y).without_data() for y in node.outputs])
