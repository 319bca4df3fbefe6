"""The ways out: an onnx-ir model becomes a ModelProto, or files. The model stays usable."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files import streaming
from onnx_autodiff.compiler.files.maps import restore_maps
from onnx_autodiff.compiler.files.tensors import SMALL_BYTES
from onnx_autodiff.compiler.gc_pause import collector_paused
from onnx_autodiff.compiler.graph import graphs

_ALIGNMENT = 64  # onnxruntime maps the data file, and vector instructions read it in place.
_STRUCTURE_BYTES = 2**27  # Room in the model file for everything but tensors.
_STREAMED_BYTES = 2**16
_Store = Callable[[ir.TensorProtocol], ir.TensorProtocol]


def data_path(path: Path) -> Path:
    """Return where the external data of the model at `path` goes."""
    return path.with_name(f"{path.name}.data")


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Return a self-contained ModelProto, with external tensors read in."""
    return _serialize(model, _read_in)


def write_model(model: ir.Model, path: Path, *, external: bool) -> list[Path]:
    """Write binary protobuf, with a data file if asked for or needed. Return the files written."""
    try:
        if external or _weight_bytes(model) > limits.MAX_FILE_BYTES - _STRUCTURE_BYTES:
            with contextlib.closing(_DataFile(data_path(path))) as data:
                proto = _serialize(model, data.store)
            path.write_bytes(streaming.encoded(proto))
            return [path, data.path] if data.is_used else [path]
        _write_one_file(model, path)
        return [path]
    except OSError as error:
        raise AutodiffError(
            f"Cannot write '{path.name}': {error.strerror or error}. Free some space, or write elsewhere."
        ) from error
    except EncodeError as error:
        raise AutodiffError(
            f"Cannot write '{path.name}': even without its initializers it is beyond the limit of 2 GiB. "
            "Move the tensors that its functions and attributes hold into initializers."
        ) from error


def _write_one_file(model: ir.Model, path: Path) -> None:
    large = {
        name: tensor
        for name, tensor in model.graph.initializers.tensor_items()
        if tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _STREAMED_BYTES
    }
    with contextlib.ExitStack() as undo:
        for name, tensor in large.items():
            _swap(undo, model.graph.initializers[name], streaming.hollow(tensor))
        proto = to_proto(model)
    with path.open("wb") as file:
        streaming.write_filled(file, proto, large)


class _DataFile:
    """Streams tensors into a file, which exists only once it holds one.

    `ir.save` does the like, but leaves the external tensors of functions pointing at the source.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: BinaryIO | None = None

    @property
    def is_used(self) -> bool:
        return self._file is not None

    def store(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        may_be_a_shape = len(tensor.shape) <= 1 and tensor.nbytes < SMALL_BYTES
        if tensor.dtype == ir.DataType.STRING or tensor.size <= 1 or may_be_a_shape:
            return _read_in(tensor)
        self._file = self._file or self.path.open("wb")
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset = self._file.tell()
        if isinstance(tensor, ir.ExternalTensor):
            tensor.tofile(self._file)
        else:
            self._file.write(tensor.tobytes())
        shape, name = ir.Shape(tensor.shape.numpy()), tensor.name or ""
        return ir.ExternalTensor(self.path.name, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _read_in(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    # `tobytes` would keep a file descriptor open for each tensor.
    content = io.BytesIO()
    tensor.tofile(content)
    proto = ir.serde.serialize_tensor(streaming.hollow(tensor))
    proto.raw_data = content.getvalue()
    return ir.serde.TensorProtoTensor(proto)


def _weight_bytes(model: ir.Model) -> int:
    held = [value.const_value for graph in graphs.all_graphs(model) for value in graph.initializers.values()]
    held += [
        attribute.value for _, attribute, may_be_external in _tensor_attributes(model) if may_be_external
    ]
    return sum(tensor.nbytes for tensor in held if tensor is not None)


def _tensor_attributes(model: ir.Model) -> Iterator[tuple[MutableMapping[str, ir.Attr], ir.Attr, bool]]:
    """Yield each attribute that holds tensors, with its owner and whether it may be external data."""
    owners: list[tuple[MutableMapping[str, ir.Attr], bool]] = [
        (node.attributes, graphs.is_op(node, "Constant")) for node in model.graph.all_nodes()
    ]
    for function in model.functions.values():
        owners += [(function.attributes, False), *((node.attributes, False) for node in function.all_nodes())]
    for owner, may_be_external in owners:
        for attribute in list(owner.values()):
            if (
                attribute.type in (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)
                and not attribute.is_ref()
            ):
                yield owner, attribute, may_be_external


def _serialize(model: ir.Model, store: _Store) -> onnx.ModelProto:
    """Serialize with each tensor swapped for what `store` makes of it, and swap them back."""
    with collector_paused(), contextlib.ExitStack() as undo:
        for graph in graphs.all_graphs(model):
            for value in graph.initializers.values():
                assert value.const_value is not None
                _swap(undo, value, store(value.const_value))
        for owner, attribute, may_be_external in _tensor_attributes(model):
            undo.callback(owner.__setitem__, attribute.name, attribute)
            owner[attribute.name] = _stored(attribute, store if may_be_external else _read_in)
        proto = ir.serde.serialize_model(model)
    restore_maps(proto)
    return proto


def _swap(undo: contextlib.ExitStack, value: ir.Value, tensor: ir.TensorProtocol) -> None:
    undo.callback(setattr, value, "const_value", value.const_value)
    value.const_value = tensor


def _stored(attribute: ir.Attr, store: _Store) -> ir.Attr:
    is_single = attribute.type == ir.AttributeType.TENSOR
    value: Any = store(attribute.value) if is_single else [store(tensor) for tensor in attribute.value]
    return ir.Attr(attribute.name, attribute.type, value, doc_string=attribute.doc_string)
