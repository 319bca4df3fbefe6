"""Arrays that stay in their file, and are read piece by piece.

A memory map would be simpler, but it ends the process with SIGBUS when its file is cut short.
"""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.facts import Array

CHUNK_BYTES = 2**24


class FileChanged(AutodiffError):
    """A file no longer holds what was examined when it was opened."""


class OpenFile:
    """It stays open while in use, so moving or deleting the file does no harm."""

    def __init__(self, path: Path) -> None:
        self.path, self.stream = path, path.open("rb", buffering=0)
        weakref.finalize(self, self.stream.close)
        self.size, self._modified = self._stamp()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            self.stream.seek(offset)
            while buffer:
                if not (count := self.stream.readinto(buffer)):
                    raise self._changed()
                buffer = buffer[count:]
        except OSError as error:
            raise self._changed(error) from error

    def require_unchanged(self) -> None:
        try:
            stamp = self._stamp()
        except OSError as error:
            raise self._changed(error) from error
        if stamp != (self.size, self._modified):
            raise self._changed()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def _changed(self, error: OSError | None = None) -> FileChanged:
        fault = "was changed" if error is None else f"could not be read ({error.strerror})"
        return FileChanged(
            f"'{self.path}' {fault} while it was in use. Restore it, and save other data under another name."
        )


@dataclass(frozen=True)
class StoredArray:
    """An array in C order. It has those of an ndarray's methods that need not read it whole."""

    file: OpenFile
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.reshape((1, *self.shape)).take([0]).reshape(self.shape), dtype)

    def reshape(self, shape: tuple[int, ...]) -> StoredArray:
        assert math.prod(shape) == self.size
        return replace(self, shape=shape)

    def take(self, indices: Any, axis: int = 0) -> Array:
        """Neighbouring indices are read at once."""
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        rows = np.add.outer(np.arange(math.prod(before)) * self.shape[axis], indices).ravel()
        width = math.prod(after) * self.dtype.itemsize
        content = np.empty(len(rows) * width, np.uint8)
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        ends, buffer = [*starts[1:].tolist(), len(rows)], content.data
        for start, end, row in zip(starts.tolist(), ends, rows[starts].tolist(), strict=False):
            self.file.read_into(buffer[start * width : end * width], self.offset + row * width)
        self.file.require_unchanged()
        return np.ndarray((*before, len(indices), *after), self.dtype, content)

    def min(self, **_: Any) -> Any:
        return np.min([chunk.min() for _, chunk in chunks(self)])

    def max(self, **_: Any) -> Any:
        return np.max([chunk.max() for _, chunk in chunks(self)])


AnyArray: TypeAlias = Array | StoredArray


def chunks(array: AnyArray, axis: int = 0) -> Iterator[tuple[int, Array]]:
    """Pieces that fit in memory, each with its first index along `axis`, and with that axis first."""
    length = array.shape[axis]
    stride = max(1, CHUNK_BYTES * length // max(array.nbytes, 1))
    for start in range(0, length, stride):
        yield start, np.moveaxis(take(array, np.arange(start, min(start + stride, length)), axis), axis, 0)


def take(array: AnyArray, indices: Array, axis: int) -> Array:
    # ndarray.take would first copy the whole of an array in Fortran order.
    return (
        array[(slice(None),) * axis + (indices,)]
        if isinstance(array, np.ndarray)
        else array.take(indices, axis)
    )
