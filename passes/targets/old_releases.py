"""Avoids a form on which earlier releases of onnxruntime crash. Several GPU builds are still at those."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.graph.graphs import prepend, replace_input
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import TrainingModel


def view_half_weights(training: TrainingModel) -> None:
    """Read each float16 input that has a default through a Reshape, which copies nothing.

    From 1.23 to 1.28, onnxruntime takes it for a constant as it folds its own Cast to float32 into it.
    """
    if training.options.weights == "inputs":
        return
    for model in training.models:
        op = Builder(training.context, prefix="view")
        for weight in model.graph.inputs:
            if (tensor := weight.const_value) is None or tensor.dtype != ir.DataType.FLOAT16:
                continue
            if readers := list(weight.uses()):
                x = op.wrap(weight)
                view = op.known_as(op.Reshape(x, op.Shape(x), allowzero=1), facts_of(weight))
                for node, index in readers:
                    replace_input(node, index, view.value)
        prepend(model.graph, op.release())
