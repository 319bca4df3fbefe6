"""Matrices that a loop only multiplies by. Each gets its gradient from one product after the loop."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import Expr, prod
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.rules.control.tapes import can_be_stacked


def weight_products(context: Context, body: ir.Graph, captured: Sequence[ir.Value]) -> list[ir.Node]:
    """Return the readers of each capture that is read only as the right side of matrix products."""
    readers: dict[ir.Value, list[ir.Node]] = {x: [] for x in captured if x not in body.outputs}
    for node in body:
        for value in dict.fromkeys(operands(node)):
            readers.get(value, []).append(node)
    return [
        node
        for weight, nodes in readers.items()
        if all(_multiplies_by(x, weight, body) and x.op_type not in context.supplied for x in nodes)
        for node in nodes
    ]


def _multiplies_by(node: ir.Node, weight: ir.Value, body: ir.Graph) -> bool:
    return (
        is_op(node, "Gemm", "MatMul")
        and [i for i, x in enumerate(node.inputs) if x is weight] == [1]
        and facts_of(weight).rank == 2
        and not node.attributes.get_int("transA", 0)
        and all(can_be_stacked(x, body) for x in (operands(node)[0], node.outputs[0]))
    )


def weight_gradient(node: ir.Node, weight: Expr, gs: Expr, lefts: Expr) -> Expr:
    """Return the weight's gradient, from the stacked gradients and left sides of the product `node`."""
    order = -1 if node.attributes.get_int("transB", 0) else 1
    count = prod(lefts.shape[:-1])
    # The widths are the weight's, because a stack of no iterations has lost its dynamic sizes.
    pair = [x.reshape([count, width]) for x, width in zip((lefts, gs)[::order], weight.shape, strict=True)]
    return weight.op.Gemm(*pair, transA=1, alpha=node.attributes.get_float("alpha"))
