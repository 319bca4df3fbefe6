"""One array of a data set, fitted to the input that it feeds and checked to its last entry."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graphs import is_op
from onnx_autodiff.compiler.shapes.facts import Array, facts_of

_CHUNK_BYTES = 2**24  # The data may be larger than memory.
_ROUNDING = 1e-5
_RESHAPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

# Which entries are wrong, and why.
Fault = tuple[Callable[[Array], Array], str]


@dataclass(frozen=True)
class Column:
    array: Array
    dtype: np.dtype[Any]

    def take(self, rows: Array) -> Array:
        """A scalar is the same for every batch."""
        return np.asarray(self.array[rows] if self.array.ndim else self.array, self.dtype, order="C")


def fit_column(subject: str, array: Array, port: ir.Value, loss: Mapping[str, Any] | None) -> Column:
    """`subject` names the array in messages. `loss` describes what reads it, if it is a target."""
    if not isinstance(port.type, ir.TensorType) or port.type.dtype == ir.DataType.STRING:
        raise AutodiffError(
            f"The input '{port.name}' is {port.type}, and train feeds only arrays of numbers."
        )
    if array.dtype.kind in "SUcmM" or array.dtype.names:
        advice = "Number the classes from 0" if loss is not None else "Turn it into real numbers"
        raise AutodiffError(f"{subject} holds {array.dtype.name} values, not real numbers. {advice}.")
    dtype = port.type.dtype.numpy()
    if port.shape is not None:
        array = _reshaped(subject, array, port.shape, loss)
    # In an additive mask or a log-probability, minus infinity has a meaning.
    is_log = re.search("mask|bias", str(port.name), re.I) or (loss or {}).get("holds") == "log-probabilities"
    faults = [
        *_type_faults(array.dtype, dtype, bool(is_log)),
        *_loss_faults(loss or {}),
        *_table_faults(port),
    ]
    _scan(subject, np.atleast_1d(array), faults)
    return Column(array, dtype)


def _reshaped(subject: str, array: Array, shape: ir.Shape, loss: Mapping[str, Any] | None) -> Array:
    wanted = [size if isinstance(size, int) and size >= 0 else None for size in shape]
    if not wanted:
        if array.size != 1:
            raise AutodiffError(f"{subject} has shape {list(array.shape)}, and the model takes one number.")
        return array.reshape(())
    if not array.ndim:
        raise AutodiffError(f"{subject} is one number, and the model takes {shape}. Give one row an example.")
    candidates = [array, *([array[:, None]] if array.ndim == 1 and wanted[1:] == [1] else [])]
    if loss is not None:
        candidates += [array.squeeze(axis) for axis in (-1, 1) if array.ndim > 1 and array.shape[axis] == 1]
        candidates += [np.expand_dims(array, axis) for axis in (-1, 1) if wanted[1:] and wanted[axis] == 1]
    for candidate in candidates:
        if _fits(candidate.shape, wanted):
            return candidate
    raise AutodiffError(
        f"{subject} has shape {list(array.shape)}, and the model takes {shape}. "
        f"{_shape_advice(array, wanted, loss)}"
    )


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(
        w in (n, None) for n, w in zip(shape[1:], wanted[1:], strict=True)
    )


def _shape_advice(array: Array, wanted: Sequence[int | None], loss: Mapping[str, Any] | None) -> str:
    last = array.ndim - 1
    if loss is not None and last == len(wanted) and array.shape[-1] == loss.get("classes"):
        return "For one-hot or soft labels add soft=true to --loss, or save their argmax."
    if last > 1:
        moves = {"last": (0, last, *range(1, last)), "first": (0, *range(2, last + 1), 1)}
        for place, order in moves.items():
            if _fits(array.transpose(order).shape, wanted):
                return f"Its channels seem to come {place}: save array.transpose{order}."
    for axis in 1, array.ndim:
        if array.ndim > 1 and _fits(np.expand_dims(array, axis).shape, wanted):
            return f"It lacks the axis for channels: save numpy.expand_dims(array, {axis})."
    if loss is not None and array.ndim < len(wanted):
        return "Check that --loss suits these labels."
    return "Examples lie along axis 0, and the other axes must match."


def _type_faults(given: np.dtype[Any], wanted: np.dtype[Any], allow_minus_infinity: bool) -> Iterator[Fault]:
    is_float = given.kind in "fV"
    if is_float:
        yield np.isnan, "Remove or fill such entries"
    if wanted.kind in "fV":
        yield (
            lambda x: np.isinf(x.astype(wanted)) & ~(allow_minus_infinity & (x < 0)),
            f"That is not finite as {wanted}: remove or scale such entries",
        )
    elif not np.can_cast(given, wanted):
        if is_float:
            yield lambda x: x != np.floor(x), "The model takes whole numbers here"
        low, high = (0, 1) if wanted.kind == "b" else (np.iinfo(wanted).min, np.iinfo(wanted).max)
        yield lambda x: (x < low) | (x > high), f"That does not fit the model's {wanted}"


def _loss_faults(loss: Mapping[str, Any]) -> Iterator[Fault]:
    holds, classes = loss.get("holds"), loss.get("classes")
    span = f"the model has {classes} classes, 0 to {classes - 1}" if classes else "classes count from 0"
    if holds == "classes":
        yield (
            lambda x: ((x < 0) | (x >= (classes or math.inf))) & (x != loss.get("ignore_index")),
            f"That label is out of range: {span}. Renumber the labels, or use --new-head for other classes",
        )
    elif holds == "sequences":
        yield lambda x: x >= (classes or math.inf), f"That label is out of range: {span}"
        yield lambda x: x == loss["blank"], "That label is the blank. Pad with -1"
    elif holds in ("fractions", "probabilities"):
        yield lambda x: (x < 0) | (x > 1 + _ROUNDING), f"That is out of range: {loss['loss']} takes 0 to 1"


def _table_faults(value: ir.Value) -> Iterator[Fault]:
    """A token beyond an embedding table would otherwise end the run when its batch comes up."""
    for node, position in value.uses():
        if is_op(node, *_RESHAPING) and position == 0:
            yield from _table_faults(node.outputs[0])
        elif is_op(node, "Gather") and position == 1 and (table := node.inputs[0]) is not None:
            shape = facts_of(table).static_shape
            if shape and table.is_initializer():
                yield _beyond(shape[node.attributes.get_int("axis", 0)], str(table.name))


def _beyond(rows: int, table: str) -> Fault:
    return (
        lambda x: (x < -rows) | (x >= rows),
        f"That is out of range: the table '{table}' has {rows} entries",
    )


def _scan(subject: str, array: Array, faults: Sequence[Fault]) -> None:
    stride = max(1, _CHUNK_BYTES * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array), stride):
        chunk = array[start : start + stride]
        for is_wrong, reason in faults:
            with np.errstate(all="ignore"):
                wrong = is_wrong(chunk)
            if wrong.any():
                place = np.unravel_index(wrong.argmax(), wrong.shape)
                value = "NaN" if chunk[place] != chunk[place] else str(chunk[place])
                raise AutodiffError(f"{subject} has {value} in example {start + place[0]}. {reason}.")
