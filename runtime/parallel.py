"""A step that several ranks share: each has the gradients of its examples, and all make the same update."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.arrays import Arrays
from onnx_autodiff.runtime.ranks import Ranks
from onnx_autodiff.runtime.session import Session
from onnx_autodiff.runtime.state import State
from onnx_autodiff.runtime.stepper import Stepper

# The most entries of one message. MPI counts them in 32 bits, and needs room for a copy.
MESSAGE_ENTRIES = 2**24
Layout = Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]


@dataclass
class SharedStepper(Stepper):
    """Its trainer runs the update model."""

    ranks: Ranks
    gradients: Session
    # Gives the counts of `manifest.totals`, if there are any.
    counter: Session | None
    _average: Average | None = field(default=None, init=False)

    def take(self, step: int) -> float:
        shares = list(enumerate(split_rows(self.plan.rows(step), self.ranks.size, self.data.fixed_batch)))
        batches = [
            self.data.batch(rows) | self.keys.feeds(self.plan.seed, step, number)
            for number, rows in shares[self.ranks.rank :: self.ranks.size]
        ]
        totals = self._totals(batches, step)
        results: Iterable[Arrays] = (self._run(self.gradients, batch | totals, step) for batch in batches)
        if self._average is None:  # A rank may have no share, but the first always has one.
            results = list(results)
            layout = {name: (x.shape, x.dtype) for result in results for name, x in result.items()}
            self._average = Average(self.manifest.reduce, self.ranks.first_of(layout))
        means = self._average.of(results, self.ranks)
        loss = means.pop(self.manifest.loss)
        self.trainer.step(means | self._rate(step))
        return float(loss.item())

    def _totals(self, batches: list[Arrays], step: int) -> Arrays:
        if self.counter is None:
            return {}
        names = self.manifest.totals
        sums = np.zeros(len(names), np.float32)
        for batch in batches:
            counts = self._run(self.counter, batch, step)
            sums += [counts[name] for name in names]
        self.ranks.add_up(sums)
        return dict(zip(names.values(), map(np.array, sums), strict=True))

    def _run(self, session: Session, batch: Arrays, step: int) -> Arrays:
        state = self.trainer.state
        assert isinstance(state, State)
        with self._blaming(batch, step):
            return session.run({**state.buffers, **batch})


def split_rows(rows: Array, ranks: int, fixed_batch: int | None) -> list[Array]:
    """One share for each rank that gets an example, or else as many as a fixed batch size makes."""
    return np.array_split(rows, len(rows) // fixed_batch if fixed_batch else min(ranks, len(rows)))


class Average:
    """The weighted means of many tensors, gathered in one buffer for each float type.

    `weights` maps each tensor to the scalar that weighs it, or to None if it is only added up.
    """

    def __init__(self, weights: Mapping[str, str | None], layout: Layout) -> None:
        self._weights, self._layout = weights, layout
        names = dict.fromkeys([*weights, *filter(None, weights.values())])
        # Half precision is summed in single.
        types = {name: np.promote_types(layout[name][1], np.float32) for name in names}
        self._buffers: list[Array] = []
        self._sums: Arrays = {}
        for dtype in dict.fromkeys(types.values()):
            sizes = {name: math.prod(layout[name][0]) for name in names if types[name] == dtype}
            self._buffers.append(np.zeros(sum(sizes.values()), dtype))
            parts = np.split(self._buffers[-1], np.cumsum(list(sizes.values()))[:-1])
            self._sums |= {name: x.reshape(layout[name][0]) for name, x in zip(sizes, parts, strict=True)}

    def of(self, results: Iterable[Arrays], ranks: Ranks) -> Arrays:
        """The means over the results of all ranks. They last until the next call."""
        for buffer in self._buffers:
            buffer.fill(0)
        for result in results:
            for name, total in self._sums.items():
                # A mean over nothing may be NaN.
                if weight := self._weight(name, result):
                    total += np.multiply(result[name], weight, dtype=total.dtype)
        for buffer in self._buffers:
            for start in range(0, buffer.size, MESSAGE_ENTRIES):
                ranks.add_up(buffer[start : start + MESSAGE_ENTRIES])
        for name in self._weights:
            self._sums[name] /= self._weight(name, self._sums) or 1
        return {name: self._sums[name].astype(self._layout[name][1], copy=False) for name in self._weights}

    def _weight(self, name: str, arrays: Arrays) -> float:
        weight = self._weights.get(name)
        return 1.0 if weight is None else float(arrays[weight])
