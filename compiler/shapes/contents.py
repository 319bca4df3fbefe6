"""Partial evaluation: follows the contents of small tensors, which is how exporters compute shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.graph.op_sets import VIEWS
from onnx_autodiff.compiler.shapes import sizes
from onnx_autodiff.compiler.shapes.facts import INDEX_TYPES, Array, Facts, as_data
from onnx_autodiff.compiler.shapes.sizes import Size, Symbol


class _Undecided(Exception):
    """The result depends on a size that is not known yet."""


def _numbers(array: Array) -> Array:
    if array.dtype == object:
        raise _Undecided
    return array


def _sign(size: Size) -> int | None:
    """Return -1 or 1 where `size` is provably below or above zero."""
    return 1 if sizes.non_negative(size - 1) else -1 if sizes.non_negative(-size - 1) else None


def _equal(a: Size, b: Size) -> bool:
    if a != b and _sign(a - b) is None:
        raise _Undecided
    return a == b


def _less(a: Size, b: Size) -> bool:
    if _sign(a - b) == -1:
        return True
    if sizes.non_negative(a - b):
        return False
    raise _Undecided


def _truncated_quotient(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    exact = sizes.exact_quotient(a, b)
    if exact is not None or (sizes.non_negative(a) and sizes.non_negative(b)):
        return sizes.floor_divide(a, b)
    return sizes.derived("truncate", a, b, signed=True)


def _each(on_sizes: Callable[[Size, Size], Size], on_floats: Callable[..., Array]) -> Callable[..., Array]:
    def apply(*arrays: Array) -> Array:
        if arrays[0].dtype.kind not in "iuO":
            return functools.reduce(on_floats, arrays)
        return functools.reduce(np.frompyfunc(on_sizes, 2, 1), [array.astype(object) for array in arrays])

    return apply


def _mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    if fmod:
        return np.asarray(np.fmod(_numbers(a), _numbers(b)))
    return _each(lambda x, y: x - sizes.floor_divide(x, y) * y, np.mod)(a, b)


def _slice(
    x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> Array:
    index = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(_numbers(starts).tolist(), _numbers(ends).tolist(), strict=True)):
        axis = i if axes is None else _numbers(axes)[i]
        # Python would find nothing before the first entry; ONNX clamps to it.
        index[axis] = slice(max(start, -x.shape[axis]), end, 1 if steps is None else _numbers(steps)[i])
    return x[tuple(index)]


def _same(x: Array, *_: object, **__: object) -> Array:
    return x


# Results are given their proper shape and type afterwards, so a mere change of either is `_same`.
_EVALUATE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys([*VIEWS, "Cast", "CastLike"], _same),
    "Add": _each(lambda a, b: a + b, np.add),
    "Sub": _each(lambda a, b: a - b, np.subtract),
    "Mul": _each(lambda a, b: a * b, np.multiply),
    "Div": _each(_truncated_quotient, np.divide),
    "Max": _each(sizes.maximum, np.maximum),
    "Min": _each(sizes.minimum, np.minimum),
    "Equal": _each(_equal, np.equal),
    "Less": _each(_less, np.less),
    "Greater": _each(lambda a, b: _less(b, a), np.greater),
    "LessOrEqual": _each(lambda a, b: not _less(b, a), np.less_equal),
    "GreaterOrEqual": _each(lambda a, b: not _less(a, b), np.greater_equal),
    "Mod": _mod,
    "Neg": np.negative,
    "Abs": lambda x: x if all(map(sizes.non_negative, x.ravel().tolist())) else np.abs(_numbers(x)),
    "Sqrt": lambda x: np.sqrt(_numbers(x)),
    "Floor": lambda x: np.floor(_numbers(x)),
    "Ceil": lambda x: np.ceil(_numbers(x)),
    "Reciprocal": lambda x: 1 / _numbers(x),
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Where": np.where,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis=0: np.take(x, _numbers(indices), axis),
    "Slice": _slice,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Expand": lambda x, shape: x * np.ones(_numbers(shape), x.dtype),
    "Range": lambda start, limit, delta: np.arange(*(_numbers(x).item() for x in (start, limit, delta))),
    "ConstantOfShape": lambda shape, value=None: np.full(
        _numbers(shape), 0 if value is None else value.numpy().item()
    ),
    "ReduceProd": lambda x, axes=None, **_: np.prod(_reduced_vector(x, axes)),
    "ReduceSum": lambda x, axes=None, **_: np.sum(_reduced_vector(x, axes)),
}


def _reduced_vector(x: Array, axes: Array | None) -> Array:
    if x.ndim != 1 or (axes is not None and axes.size != 1):
        raise _Undecided
    return x


def evaluate(
    op_type: str, inputs: Sequence[Facts | None], attributes: Mapping[str, Any], result: Facts
) -> Array | None:
    """Return the contents of a node's small result, whose type and static shape are those of `result`."""
    function = _EVALUATE.get(op_type)
    read = inputs[:1] if function is _same else inputs
    if function is None or result.dtype is None or any(x is not None and x.data is None for x in read):
        return None
    try:
        with np.errstate(all="ignore"):
            data = np.asarray(function(*(x and x.data for x in read), **attributes))
            return _converted(data.reshape(result.static_shape or ()), result.dtype)
    # A node that would fail at run time, or overflow, has no known contents.
    except (_Undecided, ArithmeticError, IndexError, TypeError, ValueError):
        return None


def _converted(data: Array, dtype: ir.DataType) -> Array | None:
    if data.dtype != object:
        plain = data.dtype.kind in "biuf" and dtype.numpy().kind in "biuf"
        return data.astype(dtype.numpy()) if plain else None
    if dtype not in INDEX_TYPES and any(isinstance(entry, Symbol) for entry in data.flat):
        return None
    return as_data(data, dtype)
