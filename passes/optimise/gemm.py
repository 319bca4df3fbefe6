"""Cheaper forms of the matrix products in a backward graph."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.graph.graphs import operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.passes.base.results import TrainingModel
from onnx_autodiff.passes.optimise.rewriting import rewrite, sole_producer

# From this width on, a transposed copy costs less than what Gemm loses by reading its left side transposed.
_NARROWEST_COPIED = 300


def optimise_products(training: TrainingModel) -> None:
    rewrite(training, _scaled_product, "Mul")
    if training.options.tune == "cpu":
        rewrite(training, _transposed_copy, "Gemm")


def _scaled_product(op: Builder, node: ir.Node) -> Expr | None:
    """A number times a Gemm is a Gemm, which saves a pass over memory."""
    for value, factor in node.inputs, node.inputs[::-1]:
        number = None if factor is None or not op.context.is_generated(factor) else facts_of(factor).constant
        view = sole_producer(value, node, "Reshape")
        gemm = (
            sole_producer(value, node, "Gemm")
            if view is None
            else sole_producer(view.inputs[0], view, "Gemm")
        )
        if number is None or number.ndim or number.dtype != "float32" or gemm is None or len(gemm.inputs) > 2:
            continue
        if any(not op.context.is_generated(x) for x in (gemm, view or gemm)):
            continue
        alpha = gemm.attributes.get_float("alpha", 1.0) * number.item()
        product = op.Gemm(*map(op.wrap, operands(gemm)), **attribute_values(gemm) | {"alpha": alpha})
        return (
            product
            if view is None
            else op.Reshape(product, op.wrap(operands(view)[1]), **attribute_values(view))
        )
    return None


def _transposed_copy(op: Builder, node: ir.Node) -> Expr | None:
    left, right, *added = map(op.wrap, operands(node))
    rows, columns = facts_of(node.outputs[0]).static_shape or (0, 0)
    if not node.attributes.get_int("transA", 0) or min(rows, columns) < _NARROWEST_COPIED:
        return None
    # Without the Reshape, onnxruntime would fold the Transpose back into the Gemm.
    copy = op.Reshape(op.Transpose(left, perm=[1, 0]), [rows, -1])
    return op.Gemm(copy, right, *added, **attribute_values(node) | {"transA": None})
