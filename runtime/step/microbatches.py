"""Cuts a batch into micro-batches: the ranks' shards, or what a model of a fixed batch size can take."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnx_autodiff.compiler.shapes.facts import Array


class Microbatch(NamedTuple):
    rows: Array
    # What its sums and counts are multiplied by. It is 1/k where each example appears k times.
    factor: float = 1.0


def split_batch(rows: Array, ranks: int, fixed_batch: int | None) -> list[Microbatch]:
    """One for each rank that gets an example, or else as many as a fixed batch size makes.

    Examples that are left over are repeated to that size, in groups that divide it, so each counts once.
    """
    if fixed_batch is None:
        return [Microbatch(part) for part in np.array_split(rows, min(ranks, len(rows)))]
    parts = []
    while len(rows):
        size = next(n for n in range(min(len(rows), fixed_batch), 0, -1) if fixed_batch % n == 0)
        parts.append(Microbatch(np.tile(rows[:size], fixed_batch // size), size / fixed_batch))
        rows = rows[size:]
    return parts
