"""Switches BatchNormalization and Dropout between training and inference."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.graphs import all_nodes, is_op, rewire
from onnx_autodiff.passes.job import Job


def set_modes(job: Job) -> None:
    options = job.options
    if options.batch_norm is not None:
        absent = (
            "The model has no BatchNormalization, so --batch-norm changes nothing. It was probably fused "
            "into the convolutions at export; export in training mode to keep it"
        )
        for node in _nodes(job, "BatchNormalization", absent):
            if options.batch_norm == "train":
                node.attributes.add(ir.AttrInt64("training_mode", 1))
            else:
                _freeze(job, node)
    if options.dropout is not None:
        absent = (
            "The model has no Dropout, so --dropout changes nothing. Exporters keep it only in training mode"
        )
        for node in _nodes(job, "Dropout", absent):
            _switch(job, node, options.dropout == "on")


def _nodes(job: Job, op_type: str, absent: str) -> list[ir.Node]:
    found = [node for node in all_nodes(job.model) if is_op(node, op_type)]
    if not found:
        job.context.warn(absent)
    return found


def _freeze(job: Job, node: ir.Node) -> None:
    node.attributes.pop("training_mode", None)
    y, *updated = node.outputs
    node = rewire(node, node.inputs, [y])
    for statistic, output in zip(node.inputs[3:], updated, strict=False):
        if output.uses() or output.is_graph_output():
            name = job.context.node_names.fresh(f"{node.name}/Identity")
            node.append(ir.Node("", "Identity", [statistic], outputs=[output], name=name))


def _switch(job: Job, node: ir.Node, on: bool) -> None:
    op = Builder(job.context)
    node.resize_inputs(3)
    node.replace_input_with(2, op.constant(on).value)
    node.prepend(op.release())
