"""Checkpoints: one safetensors file, keyed by state input names, with a record of the run as metadata."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.data.readers import open_arrays
from onnx_autodiff.runtime.data.stored import AnyArray

FILE_NAME = "checkpoint.safetensors"
KEY = "autodiff.checkpoint"
FORMAT = 1
# The tensors that are not state: each step's learning rate and loss, and the weights of the best epoch.
CURVE, BEST_PREFIX = "autodiff.curve", "autodiff.best/"


def state_file(path: str | os.PathLike[str]) -> Path:
    """The checkpoint in the folder `path`, if there is one, and otherwise `path`."""
    return Path(path, FILE_NAME) if os.path.isfile(Path(path, FILE_NAME)) else Path(path)


def read_state(path: str | os.PathLike[str]) -> Mapping[str, Array]:
    """The arrays of a checkpoint, of a folder that holds one, or of a file of plain arrays."""
    read_record(path)
    arrays = open_arrays(state_file(path)).items()
    return _ReadOnDemand({name: x for name, x in arrays if not name.startswith((CURVE, BEST_PREFIX))})


class _ReadOnDemand(Mapping[str, Array]):
    """Most of a state is the optimizer's, which an export never asks for."""

    def __init__(self, arrays: Mapping[str, AnyArray]) -> None:
        self._arrays = arrays

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self._arrays[name])

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def read_record(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """What a checkpoint says about its run. None for any other file."""
    file = state_file(path)
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            text = (opened.metadata() or {})[KEY]
    except (OSError, KeyError, safetensors.SafetensorError):
        return None
    try:
        record: dict[str, Any] = json.loads(text)
        version = record["format"]
    except (ValueError, TypeError, KeyError) as error:
        raise AutodiffError(f"The checkpoint '{file}' has a damaged record. Use another one.") from error
    if version != FORMAT:
        raise AutodiffError(
            f"The checkpoint '{file}' has format {version}, and this release reads {FORMAT}. "
            "Upgrade onnx-autodiff."
        )
    return record


def write_checkpoint(folder: Path, state: Mapping[str, Array], record: Mapping[str, Any]) -> None:
    """Replace the folder's checkpoint in one step, so that a kill or a power cut leaves a whole one."""
    draft, target = folder / f".{FILE_NAME}.{os.getpid()}.partial", folder / FILE_NAME
    arrays = {name: np.asarray(array, order="C") for name, array in state.items()}
    try:
        for left_by_a_kill in folder.glob(f".{FILE_NAME}.*.partial"):
            left_by_a_kill.unlink(missing_ok=True)
        content = safetensors.numpy.save(arrays, {KEY: json.dumps({"format": FORMAT, **record})})
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except (OSError, safetensors.SafetensorError) as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise AutodiffError(
            f"Cannot write '{target}': {getattr(error, 'strerror', None) or error}. "
            "Free some space, or give --checkpoint another folder."
        ) from error
    _sync_folder(folder)


def _sync_folder(folder: Path) -> None:
    """Make the rename last. Windows and some network file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
