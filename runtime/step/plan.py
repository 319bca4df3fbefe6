"""The plan of a run: which examples and which learning rate each step gets. All follow from its number."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from onnx_autodiff.compiler.shapes.facts import Array

# How many batches are sorted together. More would save no padding, and make each epoch's batches alike.
_BATCHES_SORTED = 50


@dataclass(frozen=True, eq=False)
class Plan:
    """Steps count from 0 here."""

    examples: int
    batch_size: int
    epochs: int
    seed: int = 0
    # Whether a short last batch is filled up, for a model that takes only whole ones.
    full_batches: bool = False
    peak_rate: float = 1.0
    accumulate: int = 1
    # A number of updates or, below 1, a fraction of them all.
    warmup: float = 0.0
    schedule: str = "constant"
    # With each example's length, a batch holds examples of about one length, and so little padding.
    lengths: Array | None = field(default=None, repr=False)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def updates(self) -> int:
        """The last window may be short."""
        return math.ceil(self.steps / self.accumulate)

    @property
    def rising_updates(self) -> int:
        return math.ceil(round(self.warmup * self.updates, 6)) if self.warmup < 1 else int(self.warmup)

    @property
    def depends_on_length(self) -> bool:
        return self.schedule != "constant" or 0 < self.warmup < 1

    def rows(self, step: int) -> Array:
        epoch, batch = divmod(step, self.steps_per_epoch)
        order, start = _order(self, epoch), batch * self.batch_size
        if self.full_batches:
            return order.take(range(start, start + self.batch_size), mode="wrap")
        return order[start : start + self.batch_size]

    def learning_rate(self, step: int) -> float:
        """No update gets a rate of 0, which would waste it."""
        update = min(step // self.accumulate, self.updates - 1)
        if update < (rising := self.rising_updates):
            return self.peak_rate * (update + 1) / rising
        done = (update - rising) / max(self.updates - rising, 1)
        factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.peak_rate * factors[self.schedule]


@functools.lru_cache(maxsize=1)
def _order(plan: Plan, epoch: int) -> Array:
    """Return the epoch's examples, batch after batch. With lengths, this is bucketing by length."""
    # Unlike Generator's, RandomState's results are frozen across NumPy's releases.
    random = np.random.RandomState(np.random.PCG64([plan.seed, epoch]))
    order = random.permutation(plan.examples)
    if plan.lengths is None:
        return order
    in_full_batches = order[: plan.examples - plan.examples % plan.batch_size]
    pools = np.arange(len(in_full_batches)) // (_BATCHES_SORTED * plan.batch_size)
    batches = in_full_batches[np.lexsort([plan.lengths[in_full_batches], pools])].reshape(-1, plan.batch_size)
    in_full_batches[:] = batches[random.permutation(len(batches))].ravel()
    return order
