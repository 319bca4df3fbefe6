"""Gives a scalar the rank of the tensor that it is applied to, where onnxruntime is then many times faster.

Its kernels spread a scalar of lower rank along the last axis only, which in a convolution's weights has one
or three entries.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.graph.graphs import is_op, operands, replace_input
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import TrainingModel

_LONGEST_SLOW_AXIS = 16
_FEWEST_ENTRIES = 2**10


def raise_scalars(training: TrainingModel) -> None:
    if training.options.tune != "cpu":
        return
    for graph in training.graphs:
        op = Builder(training.context)
        for node in list(graph):
            added = is_op(node, "Add", "Sub", "Mul", "Div") and training.context.is_generated(node)
            if added and (rank := _slow_rank(node.outputs[0])):
                _raise(op, node, rank)


def _slow_rank(value: ir.Value) -> int | None:
    shape = facts_of(value).static_shape or ()
    return len(shape) if math.prod(shape) >= _FEWEST_ENTRIES and shape[-1] <= _LONGEST_SLOW_AXIS else None


def _raise(op: Builder, node: ir.Node, rank: int) -> None:
    with op.serving(node.name or node.op_type):
        for index, value in enumerate(operands(node)):
            if facts_of(value).shape == ():
                replace_input(node, index, op.wrap(value).unsqueeze(range(rank)).value)
    node.prepend(placement.accompany(op.release(), node))
