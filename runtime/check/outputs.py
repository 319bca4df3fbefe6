"""Comparing the outputs of two runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from onnx_autodiff.runtime.check.tape.values import Array, Values, converted

# As a fraction of the largest entry. onnxruntime fuses each model differently, so roundings differ.
_TOLERANCES = {2: 2e-2, 4: 1e-3, 8: 1e-3}
_FLOORS = {2: 1e-3, 4: 1e-5, 8: 1e-5}


def differing(names: Iterable[str], found: Values, expected: Values) -> list[str]:
    return [name for name in names if name not in found or not _same(found[name], expected[name])]


def halved(values: Values) -> Values:
    """Return `values` in float16, to be compared with its tolerance. What overflows there is then equal."""
    return {name: converted(x, np.float16) for name, x in values.items()}


def _same(found: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        return isinstance(found, list) and len(found) == len(expected) and all(map(_same, found, expected))
    if isinstance(expected, dict):
        return list(found) == list(expected) and _same(
            *(np.array(list(d.values())) for d in (found, expected))
        )
    if not isinstance(expected, np.ndarray):
        return found is None
    if not isinstance(found, np.ndarray) or (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    return _close(found, expected) if expected.dtype.kind == "f" else np.array_equal(found, expected)


def _close(found: Array, expected: Array) -> bool:
    largest = float(np.max(np.abs(expected), initial=0, where=np.isfinite(expected)))
    allowed = _TOLERANCES[expected.itemsize] * largest + _FLOORS[expected.itemsize]
    return np.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
