"""Examples that are ready to be fed to a model, whatever they were read from."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.data.readers import Arrays

# The run's seed and the step's number, from which augmentation draws. None asks for no augmentation.
Seed = tuple[int, int] | None


class ModelWithLoss(Protocol):
    """What data is matched to: a training model or an evaluation model."""

    @property
    def data_inputs(self) -> Sequence[ir.Value]: ...

    @property
    def loss_inputs(self) -> Sequence[str]: ...

    @property
    def manifest(self) -> Manifest: ...


@dataclass(frozen=True)
class Dataset:
    # For messages, with its quotes.
    name: str
    examples: int
    read: Callable[[Array, Seed], Arrays]
    # A checksum of each thing that is fed. It does not depend on the file's name or format.
    fingerprint: Mapping[str, int | str]
    # The batch size that the model insists on, if it does.
    fixed_batch: int | None = None
    warnings: Sequence[str] = ()
    # The inputs that the data lacks, each with what it is fed instead.
    filled: Mapping[str, str] = field(default_factory=dict)
    # Each example's tokens, where a batch is padded to its longest.
    lengths: Array | None = None
    classes: Array | None = None
    is_padded_by_batch: bool = False

    def batch(self, rows: Array, seed: Seed = None) -> Arrays:
        """Return the feeds for these examples, by input name."""
        return self.read(rows, seed)

    def first_rows(self, batch_size: int) -> Array:
        return np.resize(np.arange(self.examples), self.fixed_batch or min(batch_size, self.examples))

    def short_rows(self, rows: Array) -> Array:
        """Return a cheap stand-in for the batch `rows`: of texts, one each of the two least lengths."""
        if self.lengths is None or self.fixed_batch is not None:
            return rows
        return np.sort(np.unique(self.lengths, return_index=True)[1][:2])

    def split(self, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
        """Return the examples to train on and those held out. The split is stratified by class."""
        if self.examples < 2:
            raise AutodiffError(f"{self.name} has one example, so --validate cannot hold any out.")
        order = np.random.RandomState(np.random.PCG64([seed])).permutation(self.examples)
        if self.classes is not None:
            order = order[np.argsort(_quantiles_within(self.classes[order]), kind="stable")]
        held_out = min(max(round(fraction * self.examples), 1), self.examples - 1)
        return self._subset(np.sort(order[held_out:])), self._subset(np.sort(order[:held_out]))

    def _subset(self, chosen: Array) -> Dataset:
        return replace(
            self,
            examples=len(chosen),
            read=lambda rows, seed: self.read(chosen[rows], seed),
            fingerprint={**self.fingerprint, "--validate": checksum_of(chosen)},
            lengths=None if self.lengths is None else self.lengths[chosen],
            classes=None if self.classes is None else self.classes[chosen],
        )


def checksum_of(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).tobytes())


def _quantiles_within(classes: Array) -> Array:
    """Return how far along its class each example comes, from 0 to 1."""
    sizes, by_class = np.bincount(classes), np.argsort(classes, kind="stable")
    ranks = np.empty(len(classes))
    ranks[by_class] = np.arange(len(classes)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.asarray((ranks + 0.5) / sizes[classes])
