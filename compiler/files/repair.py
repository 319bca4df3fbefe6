"""Rewriting the harmless oddities of real files, so that no pass has to know of them."""

from __future__ import annotations

import onnx

from onnx_autodiff.compiler.files import protos
from onnx_autodiff.compiler.files.tensors import Densifier
from onnx_autodiff.compiler.graph.graphs import Names

FIRST_IR_WITH_CONSTANT_INITIALIZERS = 4
_FIRST_IR_WITH_DEVICES = 11


def repair(model: onnx.ModelProto, parts: protos.Parts) -> None:
    densify = Densifier()
    _spell_default_domain(model)
    for body in parts.bodies:
        _name_nodes(body)
        for node in body.node:
            _repair_node(node, densify)
        if isinstance(body, onnx.GraphProto):
            body.name = body.name or "graph"
            body.initializer.extend(map(densify, body.sparse_initializer))
            body.ClearField("sparse_initializer")
            if model.ir_version < FIRST_IR_WITH_CONSTANT_INITIALIZERS:
                _unlist_weights(body)
    for dimension in parts.dimensions:
        if dimension.dim_value < 0 or (dimension.HasField("dim_param") and not dimension.dim_param):
            dimension.ClearField("value")
    # onnx-ir drops device configurations from a model whose version is too low for them.
    needed = _FIRST_IR_WITH_DEVICES if model.configuration else FIRST_IR_WITH_CONSTANT_INITIALIZERS
    model.ir_version = max(model.ir_version, needed)


def _spell_default_domain(model: onnx.ModelProto) -> None:
    for opset in *model.opset_import, *(o for function in model.functions for o in function.opset_import):
        if opset.domain == "ai.onnx":
            opset.domain = ""
    for function in model.functions:
        if function.domain == "ai.onnx":
            function.domain = ""
        imported = {opset.domain for opset in function.opset_import}
        if "" not in imported:
            function.opset_import.extend(opset for opset in model.opset_import if not opset.domain)


def _name_nodes(body: protos.Body) -> None:
    names = Names(node.name for node in body.node)
    seen = set()
    for index, node in enumerate(body.node):
        if not node.name or node.name in seen:
            node.name = names.fresh(node.name or f"{node.op_type}_{index}")
        seen.add(node.name)


def _repair_node(node: onnx.NodeProto, densify: Densifier) -> None:
    if node.domain == "ai.onnx":
        node.domain = ""
    if node.op_type == "Constant" and not node.domain:
        for attribute in node.attribute:
            if attribute.HasField("sparse_tensor"):
                attribute.CopyFrom(onnx.helper.make_attribute("value", densify(attribute.sparse_tensor)))


def _unlist_weights(graph: onnx.GraphProto) -> None:
    """Remove the initializers from the inputs.

    IR 3 had to list every initializer as an input, and onnxruntime treats those as constants.
    """
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    graph.ClearField("input")
    graph.input.extend(inputs)
