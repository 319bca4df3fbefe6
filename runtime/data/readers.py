"""Reading files of named arrays. Large ones stay on disk, and nothing is unpickled."""

from __future__ import annotations

import contextlib
import json
import math
import mmap
import os
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx_ir as ir
import safetensors
from numpy.lib import format as npy

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.data.stored import CHUNK_BYTES, AnyArray, OpenFile, StoredArray

Arrays = dict[str, Array]

# The arrays of a file stay on disk, unless they are this small together.
IN_MEMORY_BYTES = 2**26

_ADVICE = "Save plain arrays with numpy.savez(file, name=array, ...)."
_DAMAGE = (
    *(ValueError, EOFError, RuntimeError, struct.error, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error, safetensors.SafetensorError),
)
# A zip member's local header ends with the lengths of the two fields that precede its data.
_ZIP_HEADER = struct.Struct("<26xHH")
_SAFETENSORS_HEADER = struct.Struct("<Q")
_SAFETENSORS_TYPES = {
    "BOOL": np.dtype(bool),
    "BF16": ir.DataType.BFLOAT16.numpy(),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class ArrayFile(Mapping[str, AnyArray]):
    """The arrays of a file or a folder. Treat them as read-only."""

    arrays: Mapping[str, AnyArray]
    files: list[OpenFile]

    def __getitem__(self, name: str) -> AnyArray:
        return self.arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def require_unchanged(self) -> None:
        for file in self.files:
            file.require_unchanged()


def read_arrays(path: str | os.PathLike[str]) -> Arrays:
    """The arrays of an .npz or .safetensors file, or of a folder of .npy files, in memory."""
    return {name: np.asarray(array) for name, array in open_arrays(path).items()}


def open_arrays(path: str | os.PathLike[str]) -> ArrayFile:
    """Like `read_arrays`, but large arrays are read when their entries are needed."""
    path = Path(path)
    if not (paths := array_files(path)):
        raise AutodiffError(f"The folder '{path}' holds no .npy file. Save each array there as NAME.npy.")
    arrays: dict[str, AnyArray] = {}
    files = []
    for source in paths:
        try:
            files.append(OpenFile(source))
            found = _read_npy(files[-1]) if path.is_dir() else _read_archive(files[-1])
        except OSError as error:
            raise AutodiffError(
                f"Cannot read '{source}': {error.strerror or error}. Check the path."
            ) from error
        except _DAMAGE as error:
            raise AutodiffError(
                f"Cannot read '{source}': {str(error).rstrip('.')}. {_advice(source)}"
            ) from error
        if twice := found.keys() & arrays.keys():
            raise AutodiffError(f"The folder '{path}' has two files for '{twice.pop()}'. Remove one.")
        arrays |= found
    opened = ArrayFile(_small_ones_loaded(arrays), files)
    opened.require_unchanged()
    return opened


def array_files(path: Path) -> list[Path]:
    """The files that `read_arrays` reads."""
    if not path.is_dir():
        return [path]
    # macOS leaves hidden "._NAME.npy" files beside those that it copies.
    return sorted(file for file in path.glob("*.[nN][pP][yY]") if not file.name.startswith("._"))


def _advice(path: Path) -> str:
    if path.suffix.lower() == ".safetensors":
        return "Save it again with safetensors, or give it the suffix of its format."
    return _ADVICE


def _small_ones_loaded(arrays: dict[str, AnyArray]) -> dict[str, AnyArray]:
    loaded, room = {}, IN_MEMORY_BYTES
    for name in sorted(arrays, key=lambda name: arrays[name].nbytes):
        if (room := room - arrays[name].nbytes) >= 0:
            loaded[name] = np.asarray(arrays[name])
    return arrays | loaded


def _read_archive(file: OpenFile) -> dict[str, AnyArray]:
    """The suffix chooses the reader. The first bytes cannot: a safetensors file may begin with "PK"."""
    readers = {".safetensors": _read_safetensors, ".npz": _read_npz}
    suffix = file.path.suffix.lower()
    if suffix in readers:
        return readers[suffix](file)
    if suffix == ".npy":
        raise AutodiffError(f"'{file.path}' holds one array without a name. Name its folder instead.")
    for read in readers.values():  # Each of them refuses all but a whole file of its format.
        with contextlib.suppress(*_DAMAGE):
            return read(file)
    raise AutodiffError(f"'{file.path}' is not an .npz file, a .safetensors file or a folder. {_ADVICE}")


def _read_npy(file: OpenFile) -> dict[str, AnyArray]:
    return {file.path.stem: _npy_array(file.path.stem, file.stream, file.size, file, 0)}


def _read_npz(file: OpenFile) -> dict[str, AnyArray]:
    """A member that is not compressed is a plain .npy file inside the archive."""
    arrays = {}
    with zipfile.ZipFile(file.stream) as archive:
        for member in archive.infolist():
            name, start = member.filename.removesuffix(".npy"), None
            with archive.open(member) as stream:
                if member.compress_type == zipfile.ZIP_STORED:
                    file.read_into(memoryview(header := bytearray(_ZIP_HEADER.size)), member.header_offset)
                    start = member.header_offset + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(header))
                arrays[name] = _npy_array(name, stream, member.file_size, file, start)
                while stream.read(CHUNK_BYTES):  # zipfile compares the CRC when it reaches the end.
                    pass
    return arrays


def _npy_array(name: str, stream: IO[bytes], length: int, file: OpenFile, start: int | None) -> AnyArray:
    """The array in the `length` bytes of `stream`. Unless they are compressed, `file` has them at `start`."""
    try:
        first_version = npy.read_magic(stream) == (1, 0)
    except ValueError as error:
        raise ValueError(f"'{name}' is not a NumPy array") from error
    shape, fortran, dtype = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(
        stream
    )
    if dtype.hasobject:
        raise ValueError(
            f"'{name}' holds Python objects, such as rows of unequal length, and those are never unpickled"
        )
    nbytes = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or length - stream.tell() < nbytes:
        raise ValueError(f"'{name}' is cut short")
    if start is not None and not fortran:
        return StoredArray(file, start + stream.tell(), shape, dtype)
    if nbytes <= IN_MEMORY_BYTES:
        stream.seek(0)
        return np.asarray(npy.read_array(stream, allow_pickle=False))
    return np.ndarray(shape, dtype, _mapped_copy(name, stream, nbytes), order="F" if fortran else "C")


def _mapped_copy(name: str, stream: IO[bytes], nbytes: int) -> mmap.mmap:
    """For an array whose rows cannot be read in place. Nothing else can change a file without a name."""
    try:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy, CHUNK_BYTES)
            copy.flush()
            return mmap.mmap(copy.fileno(), nbytes, access=mmap.ACCESS_READ)
    except OSError as error:
        raise AutodiffError(
            f"Cannot unpack '{name}' into '{tempfile.gettempdir()}': {error.strerror}. "
            "Set TMPDIR, or save it uncompressed and in C order."
        ) from error


def _read_safetensors(file: OpenFile) -> dict[str, AnyArray]:
    # The library validates the file, but it reads through a memory map, and has no bfloat16 for NumPy.
    with safetensors.safe_open(file.path, "numpy") as opened:
        names = list(opened.keys())
    file.stream.seek(0)
    (length,) = _SAFETENSORS_HEADER.unpack(file.stream.read(_SAFETENSORS_HEADER.size))
    header: dict[str, Any] = json.loads(file.stream.read(length))
    arrays: dict[str, AnyArray] = {}
    for name in names:
        entry = header[name]
        if (dtype := _SAFETENSORS_TYPES.get(entry["dtype"])) is None:
            raise ValueError(f"'{name}' has the type {entry['dtype']}, which is not supported")
        start = _SAFETENSORS_HEADER.size + length + entry["data_offsets"][0]
        arrays[name] = StoredArray(file, start, tuple(entry["shape"]), dtype)
    return arrays
