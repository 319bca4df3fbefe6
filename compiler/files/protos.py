"""Walking a model while it is still a protobuf message."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx
from google.protobuf.message import Message

from onnx_autodiff.compiler.errors import AutodiffError

Body = onnx.GraphProto | onnx.FunctionProto


@dataclass
class Parts:
    """The messages of each kind that a model holds, at any depth."""

    bodies: list[Body] = field(default_factory=list)
    tensors: list[onnx.TensorProto] = field(default_factory=list)
    dimensions: list[onnx.TensorShapeProto.Dimension] = field(default_factory=list)

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Parts:
        parts = cls()
        pending: list[Message] = [model]
        while pending:
            message = pending.pop()
            pending.extend(_children(message))
            if isinstance(message, onnx.TensorShapeProto.Dimension):
                parts.dimensions.append(message)
            elif isinstance(message, onnx.TensorProto):
                parts.tensors.append(message)
            elif isinstance(message, Body):
                parts.bodies.append(message)
        return parts


def _children(message: Message) -> Iterator[Message]:
    for descriptor, content in message.ListFields():
        if descriptor.type == descriptor.TYPE_MESSAGE:
            yield from [content] if isinstance(content, Message) else reversed(content)
        elif descriptor.type == descriptor.TYPE_STRING and not isinstance(content, str):
            # Protobuf hands over a string that is not UTF-8 as bytes.
            for text in [content] if isinstance(content, bytes) else content:
                if isinstance(text, bytes):
                    raise AutodiffError(
                        f"The model is damaged: {descriptor.full_name} holds {text[:60]!r}, "
                        "which is not UTF-8 text. Export it again."
                    )


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH and not attribute.ref_attr_name:
            yield attribute.g
        yield from attribute.graphs


def given_names(body: Body) -> list[str]:
    """Return the names that a body has before any node runs: its inputs and initializers."""
    if isinstance(body, onnx.FunctionProto):
        return list(body.input)
    inputs = [value.name for value in body.input]
    listed = set(inputs)
    return inputs + [tensor.name for tensor in body.initializer if tensor.name not in listed]


def output_names(body: Body) -> list[str]:
    return list(body.output) if isinstance(body, onnx.FunctionProto) else [v.name for v in body.output]


def title(body: Body) -> str:
    return f"{body.domain}::{body.name}" if isinstance(body, onnx.FunctionProto) else body.name


def describe(node: onnx.NodeProto, body: Body) -> str:
    """Return where a node is, in the words of `graphs.describe`."""
    operator = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
    return f"node '{node.name}' ({operator}) in graph '{title(body)}'"
