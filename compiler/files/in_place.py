"""Leaves a file's large weights on disk, where protobuf would hold each of them twice."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.streaming import LENGTH_DELIMITED, varint

# ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_PATH = (7, 5, 9)
_SMALLEST_LEFT = 2**16
_FIXED_BYTES = {1: 8, 5: 4}
_VARINT, _LONGEST_VARINT = 0, 10


class Extent(NamedTuple):
    offset: int
    length: int


class StoredTensor(ir.ExternalTensor):
    """Read anew whenever it is asked for, so that nothing stays in memory once its reader is done."""

    @classmethod
    def of(cls, tensor: ir.TensorProtocol, path: Path, extent: Extent) -> StoredTensor:
        shape, name = ir.Shape(tensor.shape.numpy()), tensor.name or ""
        notes: dict[str, Any] = {
            "doc_string": tensor.doc_string,
            "metadata_props": dict(tensor.metadata_props),
        }
        return cls(path, *extent, tensor.dtype, shape=shape, name=name, **notes)

    def tobytes(self) -> bytes:
        self.tofile(content := io.BytesIO())
        return content.getvalue()

    def numpy(self) -> np.ndarray[Any, Any]:
        if self.dtype.bitwidth < 8:
            packed = ir.PackedTensor(np.frombuffer(self.tobytes(), np.uint8), self.dtype, shape=self.shape)
            return packed.numpy()
        values = np.fromfile(self.path, self.dtype.numpy(), self.size, offset=self.offset or 0)
        if values.size != self.size:
            raise AutodiffError(f"'{self.path}' changed while it was in use. Run the command again.")
        return values.reshape(self.shape.numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.asarray(self.numpy(), dtype)


def skim(file: BinaryIO, size: int) -> tuple[bytes, dict[int, Extent]]:
    """Return a binary model without its large raw initializers' bytes, and where those lie, by position."""
    extents: dict[int, Extent] = {}
    position = -1

    def without_data(end: int, depth: int) -> bytes:
        nonlocal position
        pieces = []
        for number, start, content, stop in _fields(file, end):
            is_on_path = number == _PATH[depth] and content is not None
            position += is_on_path and depth == 1
            if content is None or not is_on_path or (depth and stop - content < _SMALLEST_LEFT):
                file.seek(start)
                pieces.append(file.read(stop - start))
            elif depth == len(_PATH) - 1:
                extents[position] = Extent(content, stop - content)
            else:
                inner = without_data(stop, depth + 1)
                pieces.append(varint(number << 3 | LENGTH_DELIMITED) + varint(len(inner)) + inner)
        return b"".join(pieces)

    return without_data(size, 0), extents


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int, int | None, int]]:
    """Yield each field's number, its start, that of its content if it has a length, and its end."""
    while (start := file.tell()) < end:
        number, kind = divmod(_read_varint(file), 8)
        if kind not in (_VARINT, LENGTH_DELIMITED, *_FIXED_BYTES):
            raise DecodeError
        length = _FIXED_BYTES.get(kind) or _read_varint(file)
        stop = file.tell() + (0 if kind == _VARINT else length)
        if stop > end:
            raise DecodeError
        yield number, start, file.tell() if kind == LENGTH_DELIMITED else None, stop
        file.seek(stop)


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for place in range(_LONGEST_VARINT):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << 7 * place
        if byte[0] < 128:
            return number
    raise DecodeError
