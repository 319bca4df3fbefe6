"""Tensors whose rank differs from run to run, as after a Squeeze without axes, which drops a batch of one."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Dim, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, subgraphs
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of
from onnx_autodiff.compiler.shapes.sizes import Size


def with_fixed_rank(x: Expr) -> Expr:
    """Return `x` with the axes that it has when no dynamic size is 1, or else with its declared rank."""
    if not x.facts.rank_varies:
        return x
    facts, size_sources = _if_no_size_is_one(x.op, x.value)
    if facts.shape is not None and all(isinstance(n, int) or n in size_sources for n in facts.shape):
        shape: list[Dim] = [n if isinstance(n, int) else x.op.size(*size_sources[n]) for n in facts.shape]
        return x.reshape(shape)
    if x.value.shape is None:
        return x
    return x.reshape([x.shape_tensor.take(axis) for axis in range(len(x.value.shape))])


def _if_no_size_is_one(op: Builder, value: ir.Value) -> tuple[Facts, dict[Size, tuple[Expr, int]]]:
    """Return the facts that `value` then has, and a tensor and axis to read each squeezed size from."""
    usual: dict[ir.Value, Facts] = {}
    size_sources: dict[Size, tuple[Expr, int]] = {}
    for node in value.graph or ():
        if node.domain or subgraphs(node) or not any(facts_of(y).rank_varies for y in node.outputs):
            continue
        inputs = [None if x is None else usual.get(x, facts_of(x)) for x in node.inputs]
        results = op.context.inference.node(node, inputs)
        operand, first = node.inputs[0], inputs[0]
        if (
            is_op(node, "Squeeze")
            and results[0].rank_varies
            and operand
            and first
            and first.shape is not None
        ):
            results = [Facts(first.dtype, tuple(size for size in first.shape if size != 1))]
            size_sources |= {
                size: (op.wrap(operand), i) for i, size in enumerate(facts_of(operand).shape or ())
            }
        usual.update(zip(node.outputs, results, strict=True))
    return usual.get(value, Facts()), size_sources
