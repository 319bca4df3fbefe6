"""Writes a model without holding its large weights in memory again. Protobuf would copy them three times."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError, Message

from onnx_autodiff.compiler import limits

# An encoded message, in which a tensor stands for its bytes.
Pieces = list[bytes | ir.TensorProtocol]
LENGTH_DELIMITED = 2


def hollow(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return the tensor without its contents."""
    proto = onnx.TensorProto(name=tensor.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
    if tensor.doc_string:
        proto.doc_string = tensor.doc_string
    for key, value in sorted(tensor.metadata_props.items()):
        proto.metadata_props.add(key=key, value=value)
    return ir.serde.TensorProtoTensor(proto)


def write_filled(file: BinaryIO, proto: onnx.ModelProto, contents: Mapping[str, ir.TensorProtocol]) -> None:
    """Write `proto`, which is used up, with `contents` in the hollow initializers of those names."""
    initializers: list[Pieces] = [
        _with_field(x, "raw_data", [[contents[x.name]]]) if x.name in contents else [encoded(x)]
        for x in proto.graph.initializer
    ]
    pieces = _with_field(proto, "graph", [_with_field(proto.graph, "initializer", initializers)])
    if _length(pieces) > limits.MAX_FILE_BYTES:
        raise EncodeError
    for piece in pieces:
        if isinstance(piece, ir.ExternalTensor):
            piece.tofile(file)
        else:
            file.write(piece if isinstance(piece, bytes) else piece.tobytes())


def _with_field(message: Message, name: str, entries: Iterable[Pieces]) -> Pieces:
    """Return `message` with `entries` as the value of one field, in the order that protobuf would write."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    message.ClearField(name)
    later = {field.name: value for field, value in message.ListFields() if field.number > number}
    tail = encoded(type(message)(**later))
    pieces: Pieces = [encoded(message).removesuffix(tail)]
    for entry in entries:
        pieces += [varint(number << 3 | LENGTH_DELIMITED) + varint(_length(entry)), *entry]
    return [*pieces, tail]


def encoded(message: Message) -> bytes:
    """Raises EncodeError for what no reader would take, which protobuf itself does only in later releases."""
    content = bytes(message.SerializeToString(deterministic=True))
    if len(content) > limits.MAX_FILE_BYTES:
        raise EncodeError
    return content


def _length(pieces: Pieces) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def varint(number: int) -> bytes:
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + varint(rest) if rest else bytes([low])
