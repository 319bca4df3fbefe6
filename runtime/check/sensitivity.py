"""Whether a model magnifies the last bits of its inputs so much that two runs of it cannot be compared."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnx_autodiff.runtime.check.tape.values import Array, Values, each, is_float

_ULPS = (1, 2, 4)  # A jump, as from a Round or an ArgMax, needs several tries to show.


class Unsteady(Exception):
    """Two runs of the model are not at the same point."""


def jittered(feeds: Values) -> Iterator[Values]:
    """Yield copies of `feeds` with each float moved by a few units in its last place (ULPs). Zeros stay."""
    random = np.random.default_rng(0)
    for ulps in _ULPS:

        def moved(array: Array, ulps: int = ulps) -> Array:
            steps = ulps * (2 * random.integers(0, 2, array.shape, np.int8) - 1)
            return np.where(np.isfinite(array) & (array != 0), array + steps * np.spacing(array), array)

        yield {name: each(moved, value) if is_float(value) else value for name, value in feeds.items()}
