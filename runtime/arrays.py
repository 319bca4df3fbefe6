"""Reading files of named arrays. They stay on disk where the format allows, and nothing is unpickled."""

from __future__ import annotations

import json
import math
import mmap
import os
import struct
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx_ir as ir
import safetensors
from numpy.lib import format as npy

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.facts import Array

Arrays = dict[str, Array]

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


def read_arrays(path: str | os.PathLike[str]) -> Arrays:
    """The arrays of an .npz or .safetensors file, or of a folder of .npy files. Treat them as read-only."""
    path = Path(path)
    if not path.is_dir():
        return _read_file(path, in_folder=False)
    if not (files := array_files(path)):
        raise AutodiffError(f"The folder '{path}' holds no .npy file. Save each array there as NAME.npy.")
    return {name: array for file in files for name, array in _read_file(file, in_folder=True).items()}


def array_files(path: Path) -> list[Path]:
    """The files that `read_arrays` reads."""
    if not path.is_dir():
        return [path]
    # macOS leaves hidden "._NAME.npy" files beside those that it copies.
    return sorted(file for file in path.glob("*.npy") if not file.name.startswith("._"))


def _read_file(path: Path, *, in_folder: bool) -> Arrays:
    try:
        with path.open("rb") as file:
            start = file.read(_SAFETENSORS_HEADER.size + 1)
            if in_folder:
                file.seek(0)
                return {path.stem: _npy_array(path.stem, file, _mapped(file))}
            if start.startswith(b"PK"):
                return _read_npz(file)
            if start.startswith(npy.MAGIC_PREFIX):
                raise AutodiffError(f"'{path}' holds one array without a name. Name its folder instead.")
            if start[_SAFETENSORS_HEADER.size :] == b"{":
                return _read_safetensors(path, _mapped(file))
    except OSError as error:
        raise AutodiffError(f"Cannot read '{path}': {error.strerror or error}. Check the path.") from error
    except _DAMAGE as error:
        raise AutodiffError(f"Cannot read '{path}': {str(error).rstrip('.')}. {_ADVICE}") from error
    raise AutodiffError(f"'{path}' is not an .npz file, a .safetensors file or a folder. {_ADVICE}")


def _mapped(file: IO[bytes]) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _read_npz(file: IO[bytes]) -> Arrays:
    """`numpy.load` ignores `mmap_mode` for an archive, although a stored member is a plain .npy file."""
    whole, arrays = _mapped(file), {}
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            content = None
            if member.compress_type == zipfile.ZIP_STORED:
                fields = _ZIP_HEADER.unpack_from(whole, member.header_offset)
                content = whole[member.header_offset + _ZIP_HEADER.size + sum(fields) :][: member.file_size]
            with archive.open(member) as stream:
                arrays[name] = _npy_array(name, stream, content)
    return arrays


def _npy_array(name: str, stream: IO[bytes], content: memoryview | None) -> Array:
    """The array that `stream` holds, as a view of `content` if that maps the same bytes."""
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
    if content is None:
        stream.seek(0)
        return np.asarray(npy.read_array(stream, allow_pickle=False))
    if len(content) - stream.tell() < math.prod(shape) * dtype.itemsize:
        raise ValueError(f"'{name}' is cut short")
    return np.ndarray(shape, dtype, content, stream.tell(), order="F" if fortran else "C")


def _read_safetensors(path: Path, content: memoryview) -> Arrays:
    # The library validates the file, but it would copy each tensor, and it has no bfloat16 for NumPy.
    with safetensors.safe_open(path, "numpy") as file:
        names = list(file.keys())
    start = _SAFETENSORS_HEADER.size + _SAFETENSORS_HEADER.unpack_from(content)[0]
    header: dict[str, Any] = json.loads(bytes(content[_SAFETENSORS_HEADER.size : start]))
    arrays: Arrays = {}
    for name in names:
        entry = header[name]
        if (dtype := _SAFETENSORS_TYPES.get(entry["dtype"])) is None:
            raise ValueError(f"'{name}' has the type {entry['dtype']}, which is not supported")
        arrays[name] = np.ndarray(entry["shape"], dtype, content, start + entry["data_offsets"][0])
    return arrays
