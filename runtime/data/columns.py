"""One array of a data set, fitted to the input that it feeds and checked to its last entry."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.graph.op_sets import REARRANGING
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.data.stored import AnyArray, chunks, take

_ROUNDING = 1e-5

# Which entries are wrong, and why.
Fault = tuple[Callable[[Array], Array], str]
Shape = tuple[int, ...]
# For some examples, and their shape: 0 at the entries that a mask leaves out.
Counted = Callable[[Array, Shape], Array]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Column:
    array: AnyArray
    dtype: np.dtype[Any]
    # Where the examples lie in the array, and in the input. An input for one example may have no such axis.
    stored_axis: int = 0
    fed_axis: int | None = 0
    # The CRC-32 of the examples, in the input's type.
    checksum: int = 0

    @property
    def example_shape(self) -> Shape:
        return _without(self.array.shape, self.stored_axis)

    def take(self, rows: Array) -> Array:
        """A scalar is the same for every batch."""
        if not self.array.ndim:
            return np.asarray(self.array, self.dtype)
        batch = take(self.array, rows, self.stored_axis)
        if self.fed_axis != self.stored_axis:
            batch = batch[0] if self.fed_axis is None else np.moveaxis(batch, self.stored_axis, self.fed_axis)
        with np.errstate(invalid="ignore", over="ignore"):  # Behind a loss's mask there may be anything.
            return np.asarray(batch, self.dtype, order="C")


def zero_column(port: ir.Value, examples: int, axis: int) -> Column:
    """For an input whose other sizes are all fixed."""
    assert port.shape is not None
    assert port.dtype is not None
    sizes = [size for index, size in enumerate(port.shape) if index != axis and isinstance(size, int)]
    zeros = np.broadcast_to(np.zeros((), port.dtype.numpy()), (examples, *sizes))
    return Column(zeros, zeros.dtype, fed_axis=axis)


def fit_column(
    title: str,
    array: AnyArray,
    port: ir.Value,
    loss: Mapping[str, Any] | None,
    *,
    axis: int,
    singly: bool,
    counted: Counted,
    table_rows: Sequence[int] | None = None,
) -> Column:
    """`title` names the array in messages. `loss` describes what reads it, if it is a target.

    `axis` is the input's batch axis, and `singly` says that the model takes one example at a time.
    """
    if not isinstance(port.type, ir.TensorType) or port.type.dtype == ir.DataType.STRING:
        raise AutodiffError(
            f"The input '{port.name}' is {port.type}, and train feeds only arrays of numbers."
        )
    if array.dtype.kind in "SUcmM" or array.dtype.names:
        advice = "Number the classes from 0" if loss is not None else "Turn it into real numbers"
        raise AutodiffError(f"{title} holds {array.dtype.name} values, not real numbers. {advice}.")
    dtype = port.type.dtype.numpy()
    column = Column(array, dtype)
    if port.shape is not None:
        wanted = [size if isinstance(size, int) and size >= 0 else None for size in port.shape]
        if (reading := next(_readings(array.shape, wanted, loss, axis, singly), None)) is None:
            raise AutodiffError(f"{title} {_misfit(array.shape, port.shape, wanted, loss, axis)}")
        column = Column(array.reshape(reading[0]), dtype, *reading[1:])
    # In an additive mask or a log-probability, minus infinity has a meaning.
    is_log = re.search("mask|bias", str(port.name), re.I) or (loss or {}).get("holds") == "log-probabilities"
    faults = [
        *_type_faults(array.dtype, dtype, bool(is_log)),
        *_loss_faults(loss or {}),
        *(_beyond(rows, table) for table, rows in table_sizes(port).items()),
    ]
    return replace(column, checksum=_scan(title, column, faults, counted, table_rows))


def _readings(
    shape: Shape, wanted: list[int | None], loss: Mapping[str, Any] | None, axis: int, singly: bool
) -> Iterator[tuple[Shape, int, int | None]]:
    """The ways in which an array fits its input, best first: as which shape, and with which batch axes."""
    if not wanted and math.prod(shape) == 1:
        yield (), 0, 0
    if not shape:
        return
    example = _without(wanted, axis)
    shapes = [shape, *([(*shape, 1)] if len(shape) == 1 and example == (1,) else [])]
    if loss is not None:
        shapes += [_without(shape, i) for i in (len(shape) - 1, 1) if len(shape) > 1 and shape[i] == 1]
        shapes += [(*shape, 1)] if example[-1:] == (1,) else []
        shapes += [(shape[0], 1, *shape[1:])] if example[:1] == (1,) else []
    yield from ((x, 0, axis) for x in shapes if wanted and _fits(x[1:], example))
    if 0 < axis < len(shape) and _fits(_without(shape, axis), example):
        yield shape, axis, axis
    yield from ((x, 0, None) for x in shapes if singly and _fits(x[1:], wanted))


def _without(sizes: Sequence[Item], axis: int) -> tuple[Item, ...]:
    return (*sizes[:axis], *sizes[axis + 1 :])


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(w in (n, None) for n, w in zip(shape, wanted, strict=True))


def _misfit(
    shape: Shape, declared: ir.Shape, wanted: Sequence[int | None], loss: Mapping[str, Any] | None, axis: int
) -> str:
    if not wanted:
        return f"has shape {list(shape)}, and the model takes one number."
    if not shape:
        return f"is one number, and the model takes {declared}. Give one row an example."
    advice = (
        f"Examples lie along axis 0 or {axis}, and the other axes must match."
        if axis
        else _shape_advice(shape, wanted[1:], loss)
    )
    return f"has shape {list(shape)}, and the model takes {declared}. {advice}"


def _shape_advice(shape: Shape, example: Sequence[int | None], loss: Mapping[str, Any] | None) -> str:
    last = len(shape) - 1
    if loss is not None and last == len(example) + 1 and shape[-1] == loss.get("classes"):
        return "For one-hot or soft labels add soft=true to --loss, or save their argmax."
    if last > 1:
        moves = {"last": (0, last, *range(1, last)), "first": (0, *range(2, last + 1), 1)}
        for place, order in moves.items():
            if _fits([shape[axis] for axis in order[1:]], example):
                return f"Its channels seem to come {place}: save array.transpose{order}."
    for axis in 1, len(shape):
        if last and _fits((*shape[1:axis], 1, *shape[axis:]), example):
            return f"It lacks the axis for channels: save numpy.expand_dims(array, {axis})."
    if loss is not None and last < len(example):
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


def table_sizes(value: ir.Value) -> dict[str, int]:
    """Return the entries of each embedding table that `value` indexes."""
    sizes: dict[str, int] = {}
    for node, position in value.uses():
        if is_op(node, *REARRANGING) and position == 0:
            sizes |= table_sizes(node.outputs[0])
        elif (
            is_op(node, "Gather")
            and position == 1
            and (table := node.inputs[0])
            and table.const_value is not None
        ):
            sizes[str(table.name)] = table.const_value.shape.numpy()[node.attributes.get_int("axis", 0)]
    return sizes


def _beyond(rows: int, table: str) -> Fault:
    """A token beyond an embedding table would otherwise end the run when its batch comes up."""
    return (
        lambda x: (x < -rows) | (x >= rows),
        f"That is out of range: the table '{table}' has {rows} entries",
    )


def _scan(
    title: str, column: Column, faults: Sequence[Fault], counted: Counted, table_rows: Sequence[int] | None
) -> int:
    """Returns the checksum."""
    checksum = 0
    for start, chunk in chunks(column.array.reshape(column.array.shape or (1,)), column.stored_axis):
        for is_wrong, reason in faults:
            with np.errstate(all="ignore"):
                wrong = is_wrong(chunk)
            if (
                wrong.any()
                and (wrong := wrong & (counted(start + np.arange(len(chunk)), chunk.shape) != 0)).any()
            ):
                place = np.unravel_index(wrong.argmax(), wrong.shape)
                value = "NaN" if chunk[place] != chunk[place] else str(chunk[place])
                example = start + int(place[0])
                where = f"example {example}" if table_rows is None else f"row {table_rows[example]}"
                value = value if table_rows is None else value.removesuffix(".0")
                raise AutodiffError(f"{title} has {value} in {where}. {reason}.")
        with np.errstate(invalid="ignore", over="ignore"):
            checksum = zlib.crc32(np.ascontiguousarray(chunk, column.dtype).view(np.uint8).data, checksum)
    return checksum
