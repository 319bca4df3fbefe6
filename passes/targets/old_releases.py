"""Avoids forms on which earlier releases of onnxruntime crash. Several GPU builds are still at those."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.autodiff.residuals import keeps_forward_model
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.graph.graphs import is_op, operands, prepend, replace_input, rewire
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


def add_norm_biases(training: TrainingModel) -> None:
    """Give each LayerNormalization a bias. 1.17 and 1.18 abort as they fuse an Add into one that has none.

    They may fuse it in the training model although they do not in the source.
    """
    context, keeps_source = training.context, keeps_forward_model(training.options)
    for node in training.nodes:
        if not is_op(node, "LayerNormalization") or len(given := operands(node)) > 2:
            continue
        op = Builder(context, prefix=f"{node.name}/bias")
        scale = op.wrap(given[1])
        if scale.facts.dtype is not None and (context.is_generated(node) or not keeps_source):
            zeros = op.zeros_like(scale)
            node.prepend(placement.accompany(op.release(), node))
            rewire(node, [*given, zeros.value], node.outputs)
