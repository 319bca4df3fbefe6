"""Which files in an output folder belong to the model that is there, and which are the user's own.

A model that is written into a folder lists its files in its metadata, so the folder needs no further file.
"""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import onnx

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.atomic import same_content
from onnx_autodiff.compiler.hub import layout

FILES_KEY = "autodiff.files"
_TAIL_BYTES = 2**16


def record_files(model: Path, names: Sequence[str]) -> None:
    """Add the list to a model's file. Protobuf merges what is appended, and the end is quick to read back."""
    entry = onnx.StringStringEntryProto(key=FILES_KEY, value=json.dumps(list(names)))
    with model.open("ab") as file:
        file.write(onnx.ModelProto(metadata_props=[entry]).SerializeToString())


def replaced_files(folder: Path, model: str, companions: Mapping[str, Path]) -> list[str]:
    """The names of the files that give way to `model` and its `companions`, each model before its data.

    It is an error if a file of the user's own would be lost, or would pass for one of the model's.
    """
    replaced = dict.fromkeys(_data_files(folder, model))
    for name in layout.MODEL_NAMES if model in layout.MODEL_NAMES else [model]:
        if not os.path.isfile(folder / name):
            continue
        recorded = _recorded_files(folder / name)
        if name != model and name not in (recorded or ()):
            raise _in_the_way(folder, name, "another model")
        own = [x for x in _companion_files(folder, name) if recorded is None or x in recorded]
        replaced = dict.fromkeys([name, *_data_files(folder, name)]) | replaced | dict.fromkeys(own)
    for name in dict.fromkeys([layout.CONFIG, *companions]):  # Labels may yet call for a config.json.
        is_foreign = name not in replaced and os.path.lexists(folder / name)
        if is_foreign and not (name in companions and same_content(folder / name, companions[name])):
            raise _in_the_way(folder, name, f"a file that was not written with '{model}'")
    return list(replaced)


def was_written_into(folder: Path, model: str) -> bool:
    """Whether `model` is one that was written as this folder, with its companions."""
    return model in (_recorded_files(folder / model) or ())


def _recorded_files(model: Path) -> list[object] | None:
    try:
        with model.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            _, key, entry = file.read().rpartition(FILES_KEY.encode())
        return list(json.loads(entry[entry.index(b'["') :])) if key else None
    except (OSError, ValueError):
        return None


def _data_files(folder: Path, model: str) -> list[str]:
    endings = ".data", "_data", "_data_[0-9]", "_data_[0-9][0-9]"
    return list(layout.files_in(folder, [glob.escape(model) + ending for ending in endings]))


def _companion_files(folder: Path, model: str) -> list[str]:
    places = dict.fromkeys([PurePosixPath(), PurePosixPath(model).parent])
    return [str(place / x) for place in places for x in layout.files_in(folder / place, layout.COMPANIONS)]


def _in_the_way(folder: Path, name: str, what: str) -> AutodiffError:
    return AutodiffError(
        f"Cannot write the folder '{folder}': it holds '{name}', {what}. Move that, or name another folder."
    )
