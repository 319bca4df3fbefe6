"""Switches BatchNormalization and Dropout between training and inference."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.effects import RANDOM_OPERATORS
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.graph.graphs import Names, all_nodes, is_op, rewire
from onnx_autodiff.passes.base.storage import discard


def set_modes(context: Context) -> None:
    options = context.options
    if options.batch_norm is not None:
        absent = (
            "The model has no BatchNormalization, so --batch-norm changes nothing. It was probably fused "
            "into the convolutions at export; export in training mode to keep it"
        )
        for node in _nodes(context, "BatchNormalization", absent):
            if options.batch_norm == "train":
                node.attributes.add(ir.AttrInt64("training_mode", 1))
            else:
                _freeze(node, context.node_names)
    if options.dropout is not None:
        absent = (
            "The model has no Dropout, so --dropout changes nothing. Exporters keep it only in training mode"
        )
        for node in _nodes(context, "Dropout", absent):
            _switch(context, node, options.dropout == "on")


def _nodes(context: Context, op_type: str, absent: str) -> list[ir.Node]:
    found = [node for node in all_nodes(context.model) if is_op(node, op_type)]
    if not found:
        context.warn(absent)
    return found


def set_for_inference(model: ir.Model) -> None:
    """Take every BatchNormalization and Dropout out of training mode, at any opset. The interface stays."""
    node_names = Names.of_nodes(model)
    for node in all_nodes(model):
        if is_op(node, "BatchNormalization"):
            _freeze(node, node_names)
        elif node.op_identifier() not in model.functions:
            _drop_switch(node)


def _freeze(node: ir.Node, node_names: Names) -> None:
    """Statistics that the node returned, of the batch too before opset 14, become the running ones."""
    node.attributes.pop("training_mode", None)
    y, *updated = node.outputs
    if not updated:
        return
    node = rewire(node, node.inputs, [y])
    for statistic, output in zip(itertools.cycle(node.inputs[3:]), updated, strict=False):
        if output.uses() or output.is_graph_output():
            name = node_names.fresh(f"{node.name}/Identity")
            node.append(ir.Node("", "Identity", [statistic], outputs=[output], name=name))


def _drop_switch(node: ir.Node) -> None:
    """Every kind of dropout is off without its `training_mode` input."""
    position = RANDOM_OPERATORS.get(node.op_type)
    if position is None or position >= len(node.inputs) or (switch := node.inputs[position]) is None:
        return
    node.resize_inputs(position)
    if is_op(switch.producer(), "Constant") or not (switch.producer() or switch.is_graph_input()):
        discard(switch)


def _switch(context: Context, node: ir.Node, on: bool) -> None:
    op = Builder(context)
    node.resize_inputs(3)
    node.replace_input_with(2, op.constant(on).value)
    node.prepend(op.release())
