"""Matches named arrays to the inputs of a model with a loss."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import listing, near_names, quoted
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.forward.batch_layout import BatchLayout
from onnx_autodiff.runtime.data.columns import Column, Shape, fit_column, zero_column
from onnx_autodiff.runtime.data.dataset import Dataset, ModelWithLoss, Seed
from onnx_autodiff.runtime.data.filling import Filler
from onnx_autodiff.runtime.data.readers import IN_MEMORY_BYTES, ArrayFile, Arrays
from onnx_autodiff.runtime.data.stored import AnyArray, take
from onnx_autodiff.runtime.data.targets import class_indices, counted_entries, target_doubts

# Each of these may stand for the only target.
LABEL_KEYS = ("labels", "label", "y", "targets", "target")


@dataclass(frozen=True)
class Wording:
    """How messages speak of arrays that were made from a table."""

    # By the array's name.
    titles: Mapping[str, str]
    # Each example's row in the table.
    rows: Sequence[int]


def match_data(
    path: str,
    arrays: Mapping[str, AnyArray],
    consumer: ModelWithLoss,
    layout: BatchLayout,
    filler: Filler | None = None,
    wording: Wording | None = None,
) -> Dataset:
    """Everything that can be wrong with `arrays`, which came from `path`, is an error here."""
    manifest, filler = consumer.manifest, filler or Filler({}, ())
    ports = {
        str(port.name): port
        for port in consumer.data_inputs
        if port.name not in filler.meanings and (port.name in arrays or not port.is_initializer())
    }
    targets = [name for name in ports if name in consumer.loss_inputs]
    axes = {name: layout.axes.get(name, 0) for name in ports}
    zeroed = [x for x in layout.states if x not in arrays and _has_fixed_examples(ports[x], axes[x])]
    keys = _keys(
        path, arrays, [x for x in ports if x not in zeroed], list(manifest.targets.values()) or targets
    )
    titles = {
        name: wording.titles[key] if wording else f"The array '{key}' in '{path}'"
        for name, key in keys.items()
    }
    columns, warnings = {}, []
    for name, key in keys.items():
        title, array, loss = titles[name], arrays[key], manifest.losses.get(name, {})
        if loss.get("labels"):
            array, notes = class_indices(title, np.asarray(array), loss)
            warnings += notes
        columns[name] = fit_column(
            title,
            array,
            ports[name],
            loss if name in targets else None,
            axis=axes[name],
            singly=layout.fixed_batch == 1,
            counted=functools.partial(_counted, loss, arrays),
            table_rows=wording.rows if wording else None,
        )
        if axes[name] and _reads_both_ways(columns[name], axes[name]):
            warnings.append(f"{title} could have its examples on axis 0 or {axes[name]}. Axis 0 is taken.")
        if arrays[key].dtype == np.uint8 and columns[name].dtype.kind == "f" and name not in targets:
            warnings.append(f"{title} holds bytes, which are fed unscaled. The model may expect 0 to 1.")
    named = {keys[name]: _named_sizes(ports[name], column) for name, column in columns.items()}
    _match_named_sizes(path, named, [keys[name] for name in targets])
    if unused := [key for key in arrays if key not in keys.values()]:
        warnings.append(f"The model has no input for {quoted(unused)} in '{path}'.")
    lengths = {keys[name]: x.array.shape[x.stored_axis] for name, x in columns.items() if x.array.ndim}
    examples = _common_length(path, lengths)
    for name in targets:
        warnings += _doubts(titles[name], columns[name], manifest.losses.get(name, {}), arrays, examples)
    fingerprint = {name: column.checksum for name, column in columns.items()} | filler.fingerprint
    columns |= {name: zero_column(ports[name], examples, axes[name]) for name in zeroed}

    def read(rows: Array, _: Seed) -> Arrays:
        if isinstance(arrays, ArrayFile):
            arrays.require_unchanged()
        return filler.completed({name: column.take(rows) for name, column in columns.items()}, len(rows))

    filled = filler.meanings | dict.fromkeys(zeroed, "zero")
    classes = _classes([columns[x] for x in targets if manifest.losses.get(x, {}).get("holds") == "classes"])
    return Dataset(
        f"'{path}'", examples, read, fingerprint, layout.fixed_batch, warnings, filled, None, classes
    )


def _classes(targets: list[Column]) -> Array | None:
    """Return a number for each example's class, if it has one class."""
    if len(targets) != 1 or targets[0].array.ndim != 1:
        return None
    return np.unique(np.asarray(targets[0].array), return_inverse=True)[1]


def _counted(loss: Mapping[str, Any], arrays: Mapping[str, AnyArray], rows: Array, shape: Shape) -> Array:
    if len(shape) != len(loss.get("axes", ())):
        return np.array(True)
    return counted_entries(loss, _mask_rows(loss, arrays, rows), shape)


def _doubts(
    title: str, target: Column, loss: Mapping[str, Any], arrays: Mapping[str, AnyArray], examples: int
) -> list[str]:
    """About a target's values, from as many examples as fit in memory."""
    if target.fed_axis != 0:
        return []
    rows = np.arange(0, examples, 1 + target.array.nbytes // IN_MEMORY_BYTES)
    return target_doubts(title, target.take(rows), loss, _mask_rows(loss, arrays, rows))


def _mask_rows(loss: Mapping[str, Any], arrays: Mapping[str, AnyArray], rows: Array) -> Arrays:
    """The loss's mask for these examples, if the data has it."""
    mask = arrays.get(loss.get("mask", ""))
    return (
        {loss["mask"]: take(mask, rows, 0)} if mask is not None and mask.ndim and len(mask) > rows[-1] else {}
    )


def _has_fixed_examples(port: ir.Value, axis: int) -> bool:
    return all(isinstance(size, int) and size >= 0 for i, size in enumerate(port.shape or ()) if i != axis)


def _reads_both_ways(column: Column, axis: int) -> bool:
    return not column.stored_axis and column.array.shape[0] == column.array.shape[axis] > 1


def has_targets(arrays: Collection[str], inputs: Collection[str]) -> bool:
    return any(key in LABEL_KEYS or key.endswith("_target") for key in arrays if key not in inputs)


def label_key(path: str, arrays: Collection[str], inputs: Collection[str]) -> str | None:
    found = [key for key in LABEL_KEYS if key in arrays and key not in inputs]
    if len(found) > 1:
        raise AutodiffError(f"'{path}' holds {quoted(found)}, and each could be the labels. Keep one.")
    return found[0] if found else None


def _keys(path: str, arrays: Collection[str], inputs: Collection[str], targets: list[str]) -> dict[str, str]:
    """The name of each input's array."""
    keys = {name: name for name in inputs}
    if len(targets) == 1 and targets[0] not in arrays:
        keys[targets[0]] = label_key(path, arrays, inputs) or targets[0]
    if not (missing := [key for key in keys.values() if key not in arrays]):
        return keys
    spare = [key for key in arrays if key not in keys.values()]
    if near := near_names(missing[0], spare):
        advice = f"Should '{near[0]}' be '{missing[0]}'?"
    elif missing == targets and len(targets) == 1:
        advice = "Save the targets under that name, or as 'labels'."
    else:
        advice = "Save one array for each input and target, under its name."
    held = quoted(list(arrays)) or "nothing"
    raise AutodiffError(f"The array {quoted(missing)} is missing from '{path}', which holds {held}. {advice}")


def _named_sizes(port: ir.Value, column: Column) -> dict[str, int]:
    dims = [dim for axis, dim in enumerate(port.shape or ()) if axis != column.fed_axis]
    pairs = zip(dims, column.example_shape, strict=False)
    return {str(dim.value): size for dim, size in pairs if isinstance(dim, ir.SymbolicDim) and dim.value}


def _match_named_sizes(path: str, named: Mapping[str, Mapping[str, int]], targets: list[str]) -> None:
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


def _common_length(path: str, lengths: Mapping[str, int]) -> int:
    if len(set(lengths.values())) > 1:
        found = listing([f"'{key}' has {length}" for key, length in lengths.items()])
        raise AutodiffError(
            f"The arrays in '{path}' have unequal lengths: {found}. Each needs one row for every example."
        )
    if not any(lengths.values()):
        raise AutodiffError(f"'{path}' holds no examples for the model's inputs. They lie along axis 0.")
    return max(lengths.values())
