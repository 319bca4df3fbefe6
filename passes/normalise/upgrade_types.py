"""The element types and ranks that onnx's inference proves from a model's inputs alone."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnx_autodiff.compiler.files.tensors import SMALL_BYTES
from onnx_autodiff.compiler.graph import graphs

Proven = tuple[ir.DataType | None, int | None]


def proven_types(model: ir.Model) -> dict[ir.Value | None, Proven]:
    """Return the type and rank of each tensor of the main graph and its subgraphs, as far as known."""
    skeleton = _Skeleton()
    graph = skeleton.graph(model.graph)
    graph.ClearField("input")
    graph.input.extend(skeleton.inputs + [skeleton.declare(value, value) for value in model.graph.inputs])
    # Inference gives up at a domain that is not imported.
    opsets = {node.domain: 1 for node in graphs.all_nodes(model)} | dict(model.opset_imports)
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    try:
        inferred = onnx.shape_inference.infer_shapes(onnx.helper.make_model(graph, opset_imports=imports))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    found = _read_types(inferred.graph)
    return {value: found[name] for value, name in skeleton.names.items() if name in found}


def _read_types(graph: onnx.GraphProto) -> dict[str, Proven]:
    found: dict[str, Proven] = {}
    for info in *graph.input, *graph.value_info, *graph.output:
        tensor = info.type.tensor_type
        if tensor.elem_type in onnx.helper.get_all_tensor_dtypes():
            rank = len(tensor.shape.dim) if tensor.HasField("shape") else None
            found[info.name] = ir.DataType(tensor.elem_type), rank
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                found |= _read_types(attribute.g)
    return found


class _Skeleton:
    """A copy for inference: no weights, no annotations that may be stale, and no name used twice."""

    def __init__(self) -> None:
        self.names: dict[ir.Value, str] = {}
        self.inputs: list[onnx.ValueInfoProto] = []

    def name(self, value: ir.Value | None) -> str:
        return self.names.setdefault(value, str(len(self.names))) if value is not None and value.name else ""

    def declare(self, value: ir.Value, like: ir.Value) -> onnx.ValueInfoProto:
        return ir.serde.serialize_value(like, name=self.name(value))

    def graph(self, graph: ir.Graph) -> onnx.GraphProto:
        proto = onnx.GraphProto(name="skeleton")
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                self._constant(proto, value, value.const_value)
        for node in graph:
            if graphs.is_op(node, "Constant") and "value" in node.attributes:
                self._constant(proto, node.outputs[0], node.attributes["value"].as_tensor())
            else:
                self._node(proto, node)
        proto.input.extend(onnx.ValueInfoProto(name=self.name(value)) for value in graph.inputs)
        proto.output.extend(onnx.ValueInfoProto(name=self.name(value)) for value in graph.outputs)
        return proto

    def _constant(self, proto: onnx.GraphProto, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        if tensor.dtype != ir.DataType.STRING and tensor.nbytes < SMALL_BYTES:
            content = ir.serde.serialize_tensor(tensor)
            proto.node.append(onnx.helper.make_node("Constant", [], [self.name(value)], value=content))
        else:
            like = ir.Value(type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
            self.inputs.append(self.declare(value, like))

    def _node(self, proto: onnx.GraphProto, node: ir.Node) -> None:
        inputs, outputs = map(self.name, node.inputs), map(self.name, node.outputs)
        copy = proto.node.add(op_type=node.op_type, domain=node.domain, input=inputs, output=outputs)
        for attribute in () if node.domain else node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                copy.attribute.append(onnx.helper.make_attribute(attribute.name, self.graph(attribute.value)))
            elif attribute.value is not None:
                copy.attribute.append(ir.serde.serialize_attribute(attribute))
