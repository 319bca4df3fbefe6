"""Helpers for the values that onnxruntime passes: arrays, lists of them, None, and lists of dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]
Values = dict[str, Any]


def is_float(value: Any) -> bool:
    """Return whether `value` is a float tensor, or a sequence of them."""
    if isinstance(value, list):
        return bool(value) and is_float(value[0])
    return isinstance(value, np.ndarray) and value.dtype.type in (np.float32, np.float64, np.float16)


def mapped(tensor: ir.TensorProtocol) -> Array:
    """Return its values in memory that is given back with the array."""
    if (
        isinstance(tensor, ir.ExternalTensor)
        and not (offset := tensor.offset or 0) % tensor.dtype.numpy().itemsize
    ):
        return np.asarray(
            np.memmap(tensor.path, tensor.dtype.numpy(), "r", offset, tuple(tensor.shape.numpy()))
        )
    return np.asarray(tensor.numpy())


def tensors(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def each(function: Callable[[Array], Array], value: Any) -> Any:
    """Apply `function` to a tensor, or to every tensor of a sequence."""
    if isinstance(value, list):
        return [each(function, item) for item in value]
    return np.asarray(function(value))  # NumPy turns rank-0 results into scalars, which onnxruntime refuses.


def converted(value: Any, dtype: Any) -> Any:
    """Return `value` in another float type, if it is float."""
    return each(lambda array: array.astype(dtype, copy=False), value) if is_float(value) else value


def is_finite(value: Any) -> bool:
    return not is_float(value) or all(np.isfinite(array).all() for array in tensors(value))


def dot(a: Array, b: Array) -> float:
    """Return the dot product, summed in float64 without a float64 copy of either."""
    return float(np.einsum("i,i->", a.ravel(), b.ravel(), dtype=np.float64))


def norm(array: Array) -> float:
    return float(np.sqrt(dot(array, array)))


def noise(random: np.random.Generator, like: Array) -> Array:
    """Return random entries of mean 0 and variance 1.

    Uniform ones take a third of the time of normal ones.
    """
    entries = random.random(like.shape, np.float32)
    entries -= np.float32(0.5)
    entries *= np.float32(np.sqrt(12))
    return entries.astype(like.dtype, copy=False)
