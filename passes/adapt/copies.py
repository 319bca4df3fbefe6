"""Finds weights that hold the same values, without ever having a large external one in memory."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.weights.aliases import is_generated
from onnx_autodiff.passes.weights.layers import is_looked_up, layers_of

_TILE = 1024
_SAMPLES = 8

# From each copy to its original, and whether it is transposed.
Copies = dict[ir.Value, tuple[ir.Value, bool]]


def float_initializers(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.initializers.values() if _tensor(value).dtype.is_floating_point()]


def find_copies(model: ir.Model, matters: Callable[[ir.Value], bool] = lambda _: True) -> Copies:
    """Return the matrices that an exporter copied from others.

    Matrices are read only where one of their shape `matters`.
    """
    by_shape: dict[Hashable, list[ir.Value]] = defaultdict(list)
    for value in float_initializers(model):
        tensor = _tensor(value)
        if len(tensor.shape) == 2 and tensor.size:
            by_shape[tensor.dtype, *sorted(tensor.shape.numpy())].append(value)
    by_sample: dict[Hashable, list[ir.Value]] = defaultdict(list)
    for shape, alike in by_shape.items():
        for value in alike if len(alike) > 1 and any(map(matters, alike)) else ():
            by_sample[shape, _sample(_tensor(value))].append(value)
    return dict(copy for alike in by_sample.values() if len(alike) > 1 for copy in _confirmed(alike))


def embedding_copies(model: ir.Model) -> Copies:
    """Return the copies of the embedding table that an output layer has too, in whichever branch."""
    matrices = [x for x in float_initializers(model) if len(_tensor(x).shape) == 2 and _tensor(x).size]
    for table in (x for x in matrices if is_looked_up(x, model.functions)):
        sizes, sample = sorted(_tensor(table).shape.numpy()), _sample(_tensor(table))
        alike = [x for x in matrices if x is not table and sorted(_tensor(x).shape.numpy()) == sizes]
        orientations = {x: orientation(table, x) for x in alike if _sample(_tensor(x)) == sample}
        copies = {x: (table, transposed) for x, transposed in orientations.items() if transposed is not None}
        is_layer = any(layers_of(x, model.functions) for x in (table, *copies))
        if copies and is_layer and not _is_fresh(_tensor(table)):
            return copies
    return {}


def orientation(original: ir.Value, copy: ir.Value) -> bool | None:
    """Return False if the two are equal, True if one is the other's transpose, and None if they differ."""
    a, b = _tensor(original), _tensor(copy)
    wanted = _digest(a, transposed=False)
    choices = (False, True) if len(b.shape) == 2 else (False,)
    return next((transposed for transposed in choices if _digest(b, transposed=transposed) == wanted), None)


def _confirmed(alike: list[ir.Value]) -> Iterator[tuple[ir.Value, tuple[ir.Value, bool]]]:
    originals: dict[bytes, ir.Value] = {}
    for value in sorted(alike, key=lambda x: (not is_table(x), is_generated(x.name or ""))):
        if _is_fresh(tensor := _tensor(value)):
            continue
        straight = _digest(tensor, transposed=False)
        if straight in originals:
            # Layers that were cloned from one prototype are equal too, so equality counts for tables alone.
            if is_table(originals[straight]):
                yield value, (originals[straight], False)
        elif (flipped := _digest(tensor, transposed=True)) in originals:
            yield value, (originals[flipped], True)
        else:
            originals[straight] = value


def _tensor(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value


def is_table(value: ir.Value) -> bool:
    return any(is_op(node, "Gather") for node in value.consumers())


def _is_fresh(tensor: ir.TensorProtocol) -> bool:
    """Whether it has two distinct values at most, like zeros, ones or an identity matrix."""
    seen: set[float] = set()
    for tile in _tiles(tensor, transposed=False):
        low, high = tile.min(), tile.max()
        seen.update((float(low), float(high)))
        if len(seen) > 2 or not ((tile == low) | (tile == high)).all():
            return False
    return True


def _sample(matrix: ir.TensorProtocol) -> bytes:
    """A few entries, at the same fraction of both axes, so that the transpose has the same ones."""
    rows, columns = (np.linspace(0, size - 1, _SAMPLES).astype(int) for size in matrix.shape.numpy())
    entries = matrix.numpy()[rows, columns]
    if isinstance(matrix, ir.ExternalTensor):
        matrix.release()
    return bytes(entries.tobytes())


def _digest(tensor: ir.TensorProtocol, *, transposed: bool) -> bytes:
    shape = tensor.shape.numpy()
    digest = hashlib.sha256(f"{tensor.dtype.name}{shape[::-1] if transposed else shape}".encode())
    for tile in _tiles(tensor, transposed=transposed) if tensor.size else ():
        digest.update(tile.tobytes())
    return digest.digest()


def _tiles(tensor: ir.TensorProtocol, *, transposed: bool) -> Iterator[Array]:
    """Squares, which are as quick to read across the rows of a file as along them."""
    held = None if isinstance(tensor, ir.ExternalTensor) else tensor.numpy()

    def matrix() -> Array:
        values = tensor.numpy() if held is None else held
        return values.T if transposed else values.reshape(len(values) if values.ndim else 1, -1)

    rows, columns = matrix().shape
    for row in range(0, rows, _TILE):
        for column in range(0, columns, _TILE):
            tile = matrix()[row : row + _TILE, column : column + _TILE].copy()
            if isinstance(tensor, ir.ExternalTensor):
                tensor.release()  # Unmaps the pages that were read.
            yield tile
