"""Cuts a long sum into blocks. One running float32 sum drifts by up to its length times the precision."""

from __future__ import annotations

import math

from onnx_autodiff.compiler.shapes.sizes import Size, Symbol

# A sum of this many terms is right to about six digits.
LONGEST_RUN = 1024
_SHORTEST_BLOCK = 16


def block_length(terms: Size) -> int | None:
    """A length that divides `terms` on every run, and is worth a stage of its own."""
    factor = math.gcd(*terms.terms.values()) if isinstance(terms, Symbol) else terms
    if factor < _SHORTEST_BLOCK:
        return None
    return next((n for n in range(LONGEST_RUN, _SHORTEST_BLOCK - 1, -1) if factor % n == 0), factor)
