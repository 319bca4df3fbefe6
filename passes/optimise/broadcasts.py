"""Drops an Expand whose reader would broadcast as far by itself, which saves a pass over memory."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import TrainingModel
from onnx_autodiff.passes.optimise.rewriting import rewrite


def drop_expansions(training: TrainingModel) -> None:
    """Transposing a sum leaves one, so they are frequent where there are tangents."""
    if training.options.mode != "reverse":
        rewrite(training, _unexpanded, "Add", "Mul", "Sub", "Sum")


def _unexpanded(op: Builder, node: ir.Node) -> Expr | None:
    given, shape = operands(node), facts_of(node.outputs[0]).shape
    narrow = [operands(x)[0] if (x := value.producer()) and is_op(x, "Expand") else value for value in given]
    if narrow == given or shape is None or not any(facts_of(x).shape == shape for x in narrow):
        return None
    # onnxruntime drops a factor of 1 too, but then breaks the graph if it fuses a reciprocal into the reader.
    factors = [x for x in narrow if facts_of(x).number != 1]
    if node.op_type == "Mul" and len(factors) == 1 and facts_of(factors[0]).shape == shape:
        return op.copy(op.wrap(factors[0]))
    if node.op_type != "Sum":
        return op.emit(node.op_type, *map(op.wrap, narrow))
    # The small ones first, so that they are added while they are small.
    first, *others = sorted(map(op.wrap, narrow), key=lambda x: x.facts.shape == shape)
    return sum(others, first)
