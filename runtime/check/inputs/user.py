"""Reading and validating the inputs that a user gives to the check."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import did_you_mean, near_names, quoted
from onnx_autodiff.runtime.check.tape.values import Array, Values
from onnx_autodiff.runtime.data.readers import read_arrays

Inputs = Mapping[str, Any] | str | os.PathLike[str]


def read_inputs(inputs: Inputs) -> Values:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    if not isinstance(inputs, str | os.PathLike):
        raise AutodiffError("The inputs must be a mapping from names to arrays, or the path of an .npz file.")
    return {name: np.array(array) for name, array in read_arrays(inputs).items()}


def conform(given: Values, ports: Sequence[ir.Value], required: Collection[str]) -> Values:
    """Return `given` in the types of the model's inputs.

    float64 may stand for float32, and int32 for int64.
    """
    by_name = {str(port.name): port for port in ports}
    for name in given:
        if name not in by_name:
            hint = did_you_mean(near_names(str(name), by_name), f"It needs {quoted(required)}.")
            raise AutodiffError(f"The inputs hold '{name}', which the model does not take. {hint}")
    if missing := [name for name in required if name not in given]:
        raise AutodiffError(f"The inputs lack {quoted(missing)}. Give an array for every input of the model.")
    return {name: conform_value(value, by_name[name]) for name, value in given.items()}


def conform_value(value: Any, port: ir.Value) -> Any:
    if isinstance(port.type, ir.OptionalType) and value is None:
        return None
    if isinstance(port.type, ir.SequenceType):
        return [_conform_array(item, port) for item in value]
    return _conform_array(value, port)


def _conform_array(value: Any, port: ir.Value) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise AutodiffError(f"The input '{port.name}' is not an array: {error}") from error
    if port.shape is not None and not fits(array.shape, port.shape):
        raise AutodiffError(
            f"The input '{port.name}' has shape {list(array.shape)}, and the model takes {port.shape}."
        )
    wanted = array.dtype if port.dtype is None else port.dtype.numpy()
    if _family(array.dtype) != _family(wanted):
        raise AutodiffError(f"The input '{port.name}' has type {array.dtype}, and the model takes {wanted}.")
    return array.astype(wanted, order="C")


def fits(shape: Sequence[int], declared: ir.Shape) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(a == b for a, b in pairs if isinstance(b, int) and b >= 0)


def _family(dtype: np.dtype[Any]) -> str:
    return {"u": "i", "U": "O", "S": "O", "V": "f"}.get(dtype.kind, dtype.kind)
