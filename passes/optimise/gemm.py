"""Cheaper forms of the matrix products in a backward graph."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.build.match import Reader
from onnx_autodiff.compiler.build.pattern import Pattern, Tensor, formula, ops
from onnx_autodiff.compiler.graph.graphs import operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.passes.base.results import TrainingModel
from onnx_autodiff.passes.optimise.rewriting import rewrite

# From this width on, a transposed copy costs less than what Gemm loses by reading its left side transposed.
_NARROWEST_COPIED = 300


def optimise_products(training: TrainingModel) -> None:
    rewrite(training, _scaled_product, "Mul")
    if training.options.tune == "cpu":
        rewrite(training, _transposed_copy, "Gemm")


@formula
def _gemm_times_factor(a: Tensor, b: Tensor, shape: Tensor, factor: Tensor) -> Pattern:
    return (ops.Gemm(a, b) | ops.Reshape(ops.Gemm(a, b), shape)) * factor


def _scaled_product(op: Builder, node: ir.Node) -> Expr | None:
    """Fold a number into the `alpha` of the Gemm that it multiplies, which saves a pass over memory."""
    # A copy marks a gradient that is wanted as it is.
    found = _gemm_times_factor.match(node.outputs[0], Reader(node.graph, copies=()))
    if found is None or not found.is_self_contained():
        return None
    _, *views, gemm = found.nodes
    number = facts_of(found["factor"]).constant
    if number is None or number.ndim or number.dtype != "float32":
        return None
    if not all(map(op.context.is_generated, (found["factor"], gemm, *views))):
        return None
    alpha = gemm.attributes.get_float("alpha", 1.0) * number.item()
    product = op.Gemm(op.wrap(found["a"]), op.wrap(found["b"]), **attribute_values(gemm) | {"alpha": alpha})
    return op.Reshape(product, op.wrap(found["shape"]), **attribute_values(views[0])) if views else product


def _transposed_copy(op: Builder, node: ir.Node) -> Expr | None:
    left, right, *added = map(op.wrap, operands(node))
    rows, columns = facts_of(node.outputs[0]).static_shape or (0, 0)
    if not node.attributes.get_int("transA", 0) or min(rows, columns) < _NARROWEST_COPIED:
        return None
    # Without the Reshape, onnxruntime would fold the Transpose back into the Gemm.
    copy = op.Reshape(op.Transpose(left, perm=[1, 0]), [rows, -1])
    return op.Gemm(copy, right, *added, **attribute_values(node) | {"transA": None})
