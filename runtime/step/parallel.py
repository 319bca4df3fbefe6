"""A data-parallel step: each rank has the gradients of its shard, and all-reduce gives all one update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.engine.ort import Session
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.microbatches import Microbatch, split_batch
from onnx_autodiff.runtime.step.state import State
from onnx_autodiff.runtime.step.stepper import Stepper

# The most entries of one message. MPI counts them in 32 bits, and needs room for a copy.
MESSAGE_ENTRIES = 2**24


@dataclass
class DataParallelStepper(Stepper):
    """Its trainer runs the update model."""

    ranks: Ranks
    gradients: Session
    # Gives the counts of `manifest.totals`, if there are any.
    counter: Session | None
    _average: Average | None = field(default=None, init=False)

    def take(self, step: int) -> float:
        means = self.means(self._own(step), step, self.ranks)
        loss = means.pop(self.manifest.loss)
        self.trainer.step(means | self._rate(step))
        return float(loss.item())

    def _own(self, step: int) -> list[tuple[int, Microbatch]]:
        parts = split_batch(self.plan.rows(step), self.ranks.size, self.data.fixed_batch)
        # Without a shard, a rank runs another's only to learn the shapes and the tensors that are equal.
        return list(enumerate(parts))[self.ranks.rank :: self.ranks.size] or [
            (0, parts[-1]._replace(factor=0.0))
        ]

    def means(self, own: Sequence[tuple[int, Microbatch]], step: int, ranks: Ranks) -> Arrays:
        """Return the loss and the update's inputs, over all `ranks`. A micro-batch's number is an RNG key."""
        seed = self.plan.seed, step
        batches = [
            (self.reader.batch(part.rows, seed) | self.keys.feeds(*seed, number), part.factor)
            for number, part in own
        ]
        if step + 1 < self.plan.steps:
            self.reader.expect([part.rows for _, part in self._own(step + 1)], (self.plan.seed, step + 1))
        totals = self._totals(batches, step, ranks)
        for batch, factor in batches:
            result = self._run(self.gradients, batch | totals, step)
            self._average = self._average or Average(self.manifest.reduce, result)
            self._average.add(result, factor)
        assert self._average is not None
        return self._average.collect(ranks) | {name: result[name] for name in self.manifest.equal}

    def _totals(self, batches: list[tuple[Arrays, float]], step: int, ranks: Ranks) -> Arrays:
        if self.counter is None:
            return {}
        names = self.manifest.totals
        sums = np.zeros(len(names), np.float32)
        for batch, factor in batches:
            counts = self._run(self.counter, batch, step)
            sums += [factor * counts[name] for name in names]
        ranks.all_sum(sums)
        return dict(zip(names.values(), map(np.array, sums), strict=True))

    def _run(self, session: Session, batch: Arrays, step: int) -> Arrays:
        state = self.trainer.state
        assert isinstance(state, State)
        with self._blaming(batch, step):
            return session.run({**state.buffers, **batch})


class Average:
    """The weighted means of many tensors, gathered in one buffer for each float type.

    `weights` maps each tensor to the scalar that weighs it, or to None if it is only added up.
    """

    def __init__(self, weights: Mapping[str, str | None], example: Arrays) -> None:
        self._weights = weights
        self._types = {name: example[name].dtype for name in (*weights, *filter(None, weights.values()))}
        # Half precision is summed in single.
        wide = {name: np.promote_types(dtype, np.float32) for name, dtype in self._types.items()}
        self._buffers: list[Array] = []
        self._sums: Arrays = {}
        for dtype in dict.fromkeys(wide.values()):
            sizes = {name: example[name].size for name in wide if wide[name] == dtype}
            self._buffers.append(np.zeros(sum(sizes.values()), dtype))
            parts = np.split(self._buffers[-1], np.cumsum(list(sizes.values()))[:-1])
            self._sums |= {name: x.reshape(example[name].shape) for name, x in zip(sizes, parts, strict=True)}

    def add(self, result: Arrays, factor: float = 1.0) -> None:
        for name, total in self._sums.items():
            if weight := factor * self._weight(name, result):  # A mean over nothing may be NaN.
                total += np.multiply(result[name], weight, dtype=total.dtype)

    def collect(self, ranks: Ranks) -> Arrays:
        """The means of what all ranks have added since the last call."""
        for buffer in self._buffers:
            for start in range(0, buffer.size, MESSAGE_ENTRIES):
                ranks.all_sum(buffer[start : start + MESSAGE_ENTRIES])
        means = {
            name: np.asarray(self._sums[name] / (self._weight(name, self._sums) or 1), self._types[name])
            for name in self._weights
        }
        for buffer in self._buffers:
            buffer.fill(0)
        return means

    def _weight(self, name: str, arrays: Arrays) -> float:
        weight = self._weights.get(name)
        return 1.0 if weight is None else float(arrays[weight])
