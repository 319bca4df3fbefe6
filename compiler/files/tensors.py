"""Checking the data of a model's tensors, wherever it is stored."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.errors import AutodiffError

# Below this size a tensor may be a shape or an axis list, which inference reads only from the model file.
SMALL_BYTES = 1024


def is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def _damaged(tensor: onnx.TensorProto, fault: str) -> AutodiffError:
    return AutodiffError(f"The tensor '{tensor.name}' is damaged: {fault}. Export the model again.")


def check_tensor(tensor: onnx.TensorProto, unread: int | None = None) -> None:
    """Refuse a tensor whose type, shape and data disagree. `unread` counts its bytes on disk."""
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise _damaged(tensor, f"{tensor.data_type} is not an element type")
    if any(size < 0 for size in tensor.dims):
        raise _damaged(tensor, f"its shape is {list(tensor.dims)}")
    if not is_external(tensor) and not _is_filled(tensor, unread):
        raise _damaged(tensor, f"its data does not match its type and its shape {list(tensor.dims)}")


def _is_filled(tensor: onnx.TensorProto, unread: int | None) -> bool:
    if tensor.data_type == onnx.TensorProto.STRING:
        return len(tensor.string_data) == math.prod(tensor.dims)
    wrapped = ir.serde.TensorProtoTensor(tensor)
    if unread is not None:
        return unread == wrapped.nbytes
    if tensor.HasField("raw_data"):  # Each access copies it.
        return len(tensor.raw_data) == wrapped.nbytes
    try:
        return len(wrapped.tobytes()) == wrapped.nbytes and wrapped.numpy().size == wrapped.size
    except (AssertionError, ValueError, OverflowError):  # onnx-ir asserts that the field suits the type.
        return False


class Densifier:
    """Makes sparse tensors dense, since onnx-ir drops them, within one budget for a whole model."""

    def __init__(self) -> None:
        self._bytes_left = limits.MAX_DENSIFIED_BYTES

    def __call__(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        if is_external(sparse.values) or is_external(sparse.indices):
            raise AutodiffError(
                f"The sparse tensor '{sparse.values.name}' has external data. Save it inside the model file."
            )
        try:
            onnx.checker.check_sparse_tensor(sparse)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise _damaged(sparse.values, str(error).rstrip(".")) from error
        values = onnx.numpy_helper.to_array(sparse.values)
        self._bytes_left -= math.prod(sparse.dims) * values.itemsize
        if self._bytes_left < 0:
            raise AutodiffError(
                f"With '{sparse.values.name}', the model's sparse tensors exceed the limit of "
                f"{limits.MAX_DENSIFIED_BYTES >> 20} MiB when dense. Store them dense, as external data."
            )
        dense = np.full(sparse.dims, "" if values.dtype == object else 0, values.dtype)
        if values.size:
            indices = onnx.numpy_helper.to_array(sparse.indices)
            dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
        return onnx.numpy_helper.from_array(dense, sparse.values.name)


def link_external(tensor: onnx.TensorProto, model_path: Path | None) -> Path:
    """Check a tensor's external data and point the tensor at it. Return the file, as a user spells it."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    description = f"The external data of tensor '{tensor.name}', '{location}',"
    if model_path is None:
        raise AutodiffError(f"{description} is not loaded. Pass the model's path, or load its external data.")
    offset, length = _extent(tensor, entries)
    try:
        path = _locate(location, model_path, description)
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            if size < offset + length:
                raise AutodiffError(
                    f"{description} is too short: it has {size:,} bytes, and the tensor ends at "
                    f"{offset + length:,}. Copy or download it again (with 'git lfs pull', if it is in Git)."
                )
            tensor.ClearField("external_data")
            if length < SMALL_BYTES:
                file.seek(offset)
                tensor.raw_data = file.read(length)
                tensor.ClearField("data_location")
                return path
    except OSError as error:
        raise AutodiffError(f"{description} cannot be read: {error.strerror}. Check the file.") from error
    # An absolute location passes by onnx-ir's own policy, which refuses every linked file.
    for key, value in ("location", path.resolve()), ("offset", offset), ("length", length):
        tensor.external_data.add(key=key, value=str(value))
    return path


def _extent(tensor: onnx.TensorProto, entries: dict[str, str]) -> tuple[int, int]:
    if tensor.data_type == onnx.TensorProto.STRING:
        raise _damaged(tensor, "strings cannot be external data")
    needed = (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8
    offset, length = entries.get("offset", "0"), entries.get("length", "0")
    if not all(number.isdecimal() and len(number) < 20 for number in (offset, length)):
        raise _damaged(tensor, f"its external data has offset '{offset}' and length '{length}'")
    if int(length) not in (0, needed):
        raise _damaged(tensor, f"its external data has length {length}, and its shape needs {needed}")
    return int(offset), needed


def _locate(location: str, model_path: Path, description: str) -> Path:
    # A cache links a model and its data into one other folder, which is then the model's folder too.
    folders = model_path.parent, model_path.resolve().parent
    outside = AutodiffError(
        f"{description} lies outside the model's folder. Save the model with its data beside it."
    )
    if Path(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",):
        raise outside
    for path in (folder / location for folder in folders):
        if path.is_file():
            allowed = [*(folder.resolve() for folder in folders), *_hub_blobs(model_path)]
            if not any(path.resolve().is_relative_to(folder) for folder in allowed):
                raise outside
            return path
    raise AutodiffError(f"{description} is missing. Put it at '{model_path.parent / location}'.")


def _hub_blobs(model_path: Path) -> list[Path]:
    """Where the files of a snapshot in the hub's cache lead: its repository's blobs, and the shared ones.

    These are not resolved, so a link called `blobs` opens no other folder.
    """
    snapshots = [x for x in model_path.parent.resolve().parents if x.match("models--*/snapshots")]
    return [folder / "blobs" for x in snapshots for folder in (x.parent, x.parent.parent)]
