"""Synthetic inputs that a model accepts, the same ones every time."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.graph.op_sets import COPYING
from onnx_autodiff.compiler.limits import MAX_SYNTHETIC_BYTES
from onnx_autodiff.runtime.check.tape.values import Array, Values
from onnx_autodiff.runtime.engine.ort import RunError

_SEQUENCE_LENGTH = 3
_VARIANTS = 4
_MEAN = 0.5  # At 0, the terms of a gradient that hold a mean of the inputs would vanish.
BACKWARD = "backward"  # Marks the nodes that say nothing about what an input may hold.

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class _Sizes:
    """What to put for unknown dimensions."""

    batch: int
    short: int
    image: int
    signal: int  # The last axis of a float input that is no image.
    distinct: bool = False  # Whether different names get different sizes, which shows mixed-up axes.
    channels: int = 3
    rank: int = 2  # Of an input that declares none.
    batch_multiple: int = 1


_SIZES = (
    _Sizes(3, 5, 32, 5, distinct=True),
    _Sizes(4, 4, 16, 4, rank=1),
    _Sizes(2, 8, 64, 512, rank=3),
    _Sizes(1, 1, 8, 1, channels=1, rank=4),
    _Sizes(2, 2, 28, 2, channels=1, rank=0),
    _Sizes(3, 3, 3, 3),
    _Sizes(1, 16, 224, 4000),
    _Sizes(1, 128, 256, 16000),
)
# The ranges of floats, after normal ones have given NaN: for Log, Sqrt and Asin; for Acosh; against overflow.
FLOATS = ((0.1, 0.9), (1.1, 2.0), (-0.05, 0.05))
# The ranges of integers, after those that suit each input's use have been refused.
_INTEGERS = (None, (0, 1), (1, 1), (0, 0))


@dataclass(frozen=True)
class Recipe:
    shapes: Shapes
    integers: tuple[int, int] | None = None
    floats: tuple[float, float] | None = None
    variant: int = 0  # An odd one flips the signs and booleans of the one before; later pairs spread wider.


def recipes(ports: Sequence[ir.Value], batch_multiple: int = 1) -> Iterator[Recipe]:
    """Yield sizes and ranges to try until the model runs, likeliest first."""
    plans = _plans(ports, MAX_SYNTHETIC_BYTES, batch_multiple)
    if not plans:
        raise RunError(f"they would pass the limit of {MAX_SYNTHETIC_BYTES >> 20} MiB")
    types = [port.dtype for port in ports if port.dtype is not None]
    integers = _INTEGERS if any(dtype.is_integer() for dtype in types) else [None]
    # Floats can be refused too: as a Dropout ratio or a Resize scale, or by keeping a Loop going.
    floats = [None, *FLOATS[:2]] if any(dtype.is_floating_point() for dtype in types) else [None]
    return itertools.starmap(Recipe, itertools.product(plans, integers, floats))


def variations(ports: Sequence[ir.Value], recipe: Recipe, batch_multiple: int = 1) -> Iterator[Recipe]:
    """Yield recipes that may take other branches than `recipe`: other values, then other modest sizes."""
    yield from (replace(recipe, variant=variant) for variant in range(1, _VARIANTS))
    for shapes in _plans(ports, min(4 * _bytes(ports, recipe.shapes), MAX_SYNTHETIC_BYTES), batch_multiple):
        if shapes != recipe.shapes:
            yield replace(recipe, shapes=shapes)


def _plans(ports: Sequence[ir.Value], most_bytes: int, batch_multiple: int) -> list[Shapes]:
    plans: list[Shapes] = []
    for sizes in _SIZES:
        shapes = _shapes(ports, replace(sizes, batch_multiple=batch_multiple))
        if shapes not in plans and _bytes(ports, shapes) <= most_bytes:
            plans.append(shapes)
    return plans


def synthesise(ports: Sequence[ir.Value], recipe: Recipe) -> Values:
    random = np.random.default_rng(recipe.variant // 2)
    feeds: Values = {}
    for port in ports:
        many = isinstance(port.type, ir.SequenceType)
        arrays = [_array(port, recipe, random) for _ in range(_SEQUENCE_LENGTH if many else 1)]
        feeds[str(port.name)] = arrays if many else arrays[0]
    return feeds


def _bytes(ports: Sequence[ir.Value], shapes: Shapes) -> int:
    # Entries are drawn in a wide type, so no type counts as narrower than float32.
    widths = (max(4, port.dtype.numpy().itemsize) if port.dtype else 4 for port in ports)
    return sum(width * math.prod(shape) for width, shape in zip(widths, shapes.values(), strict=True))


def _shapes(ports: Sequence[ir.Value], sizes: _Sizes) -> Shapes:
    chosen: dict[str, int] = {}

    def size(port: ir.Value, dimension: int | ir.SymbolicDim | None, axis: int, rank: int) -> int:
        if isinstance(dimension, int) and dimension >= 0:
            return dimension
        symbol = getattr(dimension, "value", None) or f"axis {axis} of {rank}"
        if symbol not in chosen:
            chosen[symbol] = _size(port, symbol.lower(), axis, rank, sizes, len(chosen))
        return chosen[symbol]

    shapes = {}
    for port in ports:
        declared: list[Any] = [None] * sizes.rank if port.shape is None else list(port.shape)
        shapes[str(port.name)] = tuple(size(port, d, axis, len(declared)) for axis, d in enumerate(declared))
    return shapes


def _size(port: ir.Value, symbol: str, axis: int, rank: int, sizes: _Sizes, earlier: int) -> int:
    is_float = port.dtype is not None and port.dtype.is_floating_point()
    extra = earlier % 4 if sizes.distinct else 0
    if "past" in symbol and "+" not in symbol:
        return 0  # An empty cache fits any mask.
    if "channel" in symbol:
        return sizes.channels
    if sizes.batch_multiple > 1 and (axis == 0 or "batch" in symbol):
        return min(sizes.batch, 2) * sizes.batch_multiple
    if axis == 0 and rank >= 4:
        return min(sizes.batch, 2)
    if axis == 0 or "batch" in symbol:
        return sizes.batch + extra
    if is_float and rank >= 4 and not re.search("seq|len|head", symbol):
        channels_last = port.shape is not None and isinstance(port.shape[-1], int)
        return sizes.channels if axis == 1 and not channels_last else sizes.image // (rank - 3)
    return (sizes.signal if is_float and axis == rank - 1 else sizes.short) + extra


def _array(port: ir.Value, recipe: Recipe, random: np.random.Generator) -> Array:
    name, dtype = str(port.name), port.dtype or ir.DataType.FLOAT
    shape, flipped = recipe.shapes[name], recipe.variant % 2 == 1
    entries: Any
    if dtype == ir.DataType.STRING:
        entries = np.full(shape, "a", object)
    elif "mask" in name.lower() and shape and not recipe.integers:
        entries = _mask(shape)
    elif dtype == ir.DataType.BOOL:
        entries = (random.random(shape) < 0.6 if math.prod(shape) > 1 else np.ones(shape, bool)) ^ flipped
    elif dtype.is_integer():
        entries = _integers(port, recipe, random)
    elif recipe.floats:
        entries = random.uniform(*recipe.floats, shape)
    else:
        entries = random.standard_normal(shape, np.float32) + _MEAN
        entries *= (-1 if flipped else 1) * (1 + recipe.variant // 2)
    return np.asarray(entries, dtype.numpy())


def _mask(shape: tuple[int, ...]) -> Array:
    """Return ones, but for padding at the end of the last example."""
    mask = np.ones(shape)
    if mask.size and shape[-1] > 2:
        mask[(-1,) * len(shape)] = 0
    return mask


def _integers(port: ir.Value, recipe: Recipe, random: np.random.Generator) -> Any:
    name, shape = str(port.name).lower(), recipe.shapes[str(port.name)]
    if recipe.integers:
        return random.integers(*recipe.integers, shape, endpoint=True)
    readers = list(_readers(port))
    bound = min((rows for node, i in readers if (rows := _indexed_size(node, i, recipe))), default=None)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (bound or shape[-1] or 1), shape).copy()
    if re.search("offset|axes", name) and len(shape) == 1:
        return np.arange(shape[0])
    if bound:  # Scatters forbid repeats, and the gradient of a lookup must add them up.
        indices = np.resize(random.choice(bound, min(bound, math.prod(shape)), replace=False), shape)
        return repeated(indices) if is_lookup(port) else indices
    if math.prod(shape) == 1 and any(is_op(node, "Loop") and i == 0 for node, i in readers):
        return np.full(shape, 3)
    if "len" in name or any(is_op(node, "RNN", "GRU", "LSTM") for node, _ in readers):
        longest = min((dims[1] for dims in recipe.shapes.values() if len(dims) > 1), default=3)
        return np.maximum(longest - np.arange(math.prod(shape)), 1).reshape(shape)
    if port.dtype == ir.DataType.UINT8:
        return random.integers(0, 256, shape)
    return random.integers(0, 3, shape) if shape else 2


def is_lookup(port: ir.Value) -> bool:
    """Return whether `port` holds indices that may repeat, as they may not in a scatter that overwrites."""
    if port.dtype is None or not port.dtype.is_integer() or not isinstance(port.type, ir.TensorType):
        return False
    indexed = [
        node for node, i in _readers(port) if i == 1 and node.op_type.startswith(("Gather", "Scatter"))
    ]
    scatters = (node for node in indexed if node.op_type.startswith("Scatter"))
    overwrites = any(node.attributes.get_string("reduction", "none") == "none" for node in scatters)
    return bool(indexed) and not overwrites and not re.search("position|offset", str(port.name).lower())


def repeated(indices: Array) -> Array:
    """Return a copy in which every third entry is the first again, and the middle row is the first row."""
    copy = np.array(indices)
    copy.flat[1::3] = copy.flat[:1]
    if copy.ndim > 1 and len(copy) > 2:
        copy[len(copy) // 2] = copy[0]
    return copy


def _readers(port: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Yield each node that reads the entries of `port`, however they were reshaped, and as which operand."""
    pending, seen = [port], {port}
    while pending:
        for node, index in pending.pop().uses():
            if node.meta.get(BACKWARD):
                continue
            yield node, index
            if is_op(node, *COPYING, "Concat") and (index == 0 or node.op_type == "Concat"):
                pending.extend(output for output in node.outputs if output not in seen)
                seen.update(node.outputs)


def _indexed_size(node: ir.Node, index: int, recipe: Recipe) -> int | None:
    """Return the size of the axis that an operand indexes, if it does and the size is known."""
    if index != 1 or not is_op(node, "Gather", "GatherElements", "ScatterElements", "GatherND", "ScatterND"):
        return None
    table = node.inputs[0]
    assert table is not None
    tensor = ir.convenience.get_const_tensor(table)
    shape: Any = recipe.shapes.get(str(table.name), table.shape if tensor is None else tensor.shape)
    if not shape:
        return None
    size = shape[node.attributes.get_int("axis", 0)]
    return size if isinstance(size, int) else None
