"""A file of arrays, matched to the inputs of a training model."""

from __future__ import annotations

import difflib
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.job import Job
from onnx_autodiff.runtime.arrays import Arrays
from onnx_autodiff.runtime.columns import Column, fit_column
from onnx_autodiff.runtime.report import listing, quoted

# Each of these may stand for the only target.
LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class Dataset:
    columns: Mapping[str, Column]
    examples: int
    # The batch size that the model insists on, if it does.
    fixed_batch: int | None
    warnings: list[str]

    def batch(self, rows: Array) -> Arrays:
        return {name: column.take(rows) for name, column in self.columns.items()}

    def fingerprint(self) -> list[int]:
        """Checksums of rows from all over the data, which may be too large to read."""
        rows = np.unique(np.linspace(0, self.examples - 1, _SAMPLED_ROWS, dtype=int))
        return [self.examples, *(zlib.crc32(array.tobytes()) for array in self.batch(rows).values())]


def match_data(path: Path, arrays: Arrays, job: Job) -> Dataset:
    """Everything that can be wrong with `arrays`, which came from `path`, is an error here."""
    manifest = job.manifest
    ports = {
        str(port.name): port
        for port in job.model.graph.inputs
        if port.name not in (*manifest.state, manifest.learning_rate)
        and (port.name in arrays or not port.is_initializer())
    }
    targets = [name for name, port in ports.items() if port in job.loss_tensors]
    keys = _keys(path, arrays, ports, list(manifest.targets.values()) or targets)
    columns, warnings = {}, []
    for name, key in keys.items():
        subject, loss = f"The array '{key}' in '{path}'", manifest.losses.get(name, {})
        columns[name] = fit_column(subject, arrays[key], ports[name], loss if name in targets else None)
        if arrays[key].dtype == np.uint8 and columns[name].dtype.kind == "f" and name not in targets:
            warnings.append(f"{subject} holds bytes, which are fed unscaled. The model may expect 0 to 1.")
    named = {keys[name]: _named_sizes(ports[name], column) for name, column in columns.items()}
    _match_named_sizes(path, named, [keys[name] for name in targets])
    if unused := [key for key in arrays if key not in keys.values()]:
        warnings.append(f"The model has no input for {quoted(unused)} in '{path}'.")
    lengths = {keys[name]: len(column.array) for name, column in columns.items() if column.array.ndim}
    return Dataset(columns, _common_length(path, lengths), _fixed_batch(ports), warnings)


def label_key(path: Path, arrays: Arrays, inputs: Collection[str]) -> str | None:
    found = [key for key in LABEL_KEYS if key in arrays and key not in inputs]
    if len(found) > 1:
        raise AutodiffError(f"'{path}' holds {quoted(found)}, and each could be the labels. Keep one.")
    return found[0] if found else None


def _keys(path: Path, arrays: Arrays, inputs: Collection[str], targets: list[str]) -> dict[str, str]:
    """The name of each input's array."""
    keys = {name: name for name in inputs}
    if len(targets) == 1 and targets[0] not in arrays:
        keys[targets[0]] = label_key(path, arrays, inputs) or targets[0]
    if not (missing := [key for key in keys.values() if key not in arrays]):
        return keys
    spare = [key for key in arrays if key not in keys.values()]
    if near := difflib.get_close_matches(missing[0], spare, n=1):
        advice = f"Should '{near[0]}' be '{missing[0]}'?"
    elif missing == targets and len(targets) == 1:
        advice = "Save the targets under that name, or as 'labels'."
    else:
        advice = "Save one array for each input and target, under its name."
    held = quoted(list(arrays)) or "nothing"
    raise AutodiffError(f"The array {quoted(missing)} is missing from '{path}', which holds {held}. {advice}")


def _named_sizes(port: ir.Value, column: Column) -> dict[str, int]:
    pairs = list(zip(port.shape or (), column.array.shape, strict=False))[1:]
    return {str(dim.value): size for dim, size in pairs if isinstance(dim, ir.SymbolicDim) and dim.value}


def _match_named_sizes(path: Path, named: Mapping[str, Mapping[str, int]], targets: list[str]) -> None:
    """A target must agree with one input at least. Exporters give one name to sizes that differ."""
    for target in targets:
        for axis, size in named[target].items():
            inputs = {
                key: sizes[axis] for key, sizes in named.items() if axis in sizes and key not in targets
            }
            if inputs and size not in inputs.values():
                found = listing([f"'{key}' has {length}" for key, length in inputs.items()])
                raise AutodiffError(
                    f"The array '{target}' in '{path}' has {size} along the axis '{axis}', but {found}. "
                    "Pad or crop them alike."
                )


def _common_length(path: Path, lengths: Mapping[str, int]) -> int:
    if len(set(lengths.values())) > 1:
        found = listing([f"'{key}' has {length}" for key, length in lengths.items()])
        raise AutodiffError(
            f"The arrays in '{path}' have unequal lengths: {found}. Each needs one row for every example."
        )
    if not any(lengths.values()):
        raise AutodiffError(f"'{path}' holds no examples for the model's inputs. They lie along axis 0.")
    return max(lengths.values())


def _fixed_batch(ports: Mapping[str, ir.Value]) -> int | None:
    first = {name: port.shape[0] for name, port in ports.items() if port.shape}
    sizes = {name: size for name, size in first.items() if isinstance(size, int) and size > 0}
    if len(set(sizes.values())) > 1:
        found = listing([f"'{name}' has {size}" for name, size in sizes.items()])
        raise AutodiffError(
            f"train puts examples along axis 0, but the model's inputs differ there: {found}. "
            "Compile it with --optimizer, and feed it through Trainer."
        )
    return next(iter(sizes.values()), None)
