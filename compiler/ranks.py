"""Tensors whose rank differs from run to run, as after a Squeeze without axes, which drops a batch of one."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.compiler.expr import Expr
from onnx_autodiff.compiler.graphs import is_op, operands
from onnx_autodiff.compiler.shapes.declarations import ELEMENTWISE
from onnx_autodiff.compiler.shapes.facts import facts_of


def with_fixed_rank(x: Expr) -> Expr:
    """`x` with the axes that it has when no dynamic size is 1, or failing that with its declared rank."""
    if not x.facts.rank_varies:
        return x
    if (whole := _before_squeeze(x.value)) is not None:
        return x.reshape([size for size in x.op.wrap(whole).shape if size != 1])
    if x.value.shape is None:
        return x
    return x.reshape([x.shape_tensor.take(axis) for axis in range(len(x.value.shape))])


def _before_squeeze(value: ir.Value) -> ir.Value | None:
    """The tensor of known rank from which `value` comes by a Squeeze, and then entry by entry."""
    while (node := value.producer()) is not None:
        if is_op(node, "Squeeze") and facts_of(operands(node)[0]).shape is not None:
            return operands(node)[0]
        larger = [x for x in operands(node) if math.prod(facts_of(x).static_shape or [0]) != 1]
        larger = [x for x in larger if facts_of(x).shape != ()]
        if not is_op(node, *ELEMENTWISE) or not larger or not all(facts_of(x).rank_varies for x in larger):
            return None
        value = larger[0]
    return None
