"""Tells handwritten numbers from learned ones."""

from __future__ import annotations

import math

import numpy as np

# With their reciprocals. The last three are from the formulas of Gelu and Selu.
_FAMOUS = (
    *(math.pi * x for x in (0.5, 1, 2, 1 / 180)),
    *(math.sqrt(math.pi * x) for x in (0.5, 1, 2)),
    *(math.e, math.log(2), math.log(10), math.log(10) / 10, math.log(10) / 20, math.log(2 * math.pi)),
    *(127.5, 32767, 32768, 65535, 1.702, 0.044715, 1.6732632423543772, 1.0507009873554805),
)


def is_round(number: float) -> bool:
    """Return whether it has three digits at most, or is the like of 1 / sqrt(n)."""
    if not 0.01 < abs(number) < 100:
        return not abs(number) < 1e30 or _rounds_to(number, float(f"{number:.3g}"))
    square = max(number**2, number**-2)
    return _rounds_to(number, float(f"{number:.3g}")) or _rounds_to(square, round(square))


def is_written_down(number: float, half: bool = False) -> bool:
    """Return whether it or its reciprocal is round, or a constant of mathematics.

    Half precision has hardly more than three digits, so there a number may have only one.
    """
    if is_round(number):
        return True
    tolerance = 2**-11 if half else 2e-7
    return any(
        math.isclose(x, exact, rel_tol=tolerance)
        for x in (abs(number), 1 / abs(number))
        for exact in (*_FAMOUS, 255, float(f"{x:.{1 if half else 3}g}"))
    )


def _rounds_to(number: float, exact: float) -> bool:
    return math.isclose(number, exact, rel_tol=2 * float(np.finfo(np.float32).eps))
