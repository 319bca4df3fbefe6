"""Caches what a model's frozen prefix makes of each example, from one epoch to the next."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.data.dataset import Dataset, Seed
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.engine.ort import RunError, Session

IN_MEMORY_BYTES = 2**28
# Beyond this, the prefix runs in every epoch.
MOST_BYTES = 2**33
# Examples are always computed in the same groups, so that a resumed run gets the very same numbers.
_GROUP, _GROUP_OF_TEXTS = 4, 32


def with_features(data: Dataset, prefix: Session, passed: Sequence[str]) -> Dataset:
    """Return `data` as the outputs of `prefix`, and those of its own arrays that are `passed` on."""
    return replace(data, read=_Cache(data, prefix, passed).read)


class _Cache:
    def __init__(self, data: Dataset, prefix: Session, passed: Sequence[str]) -> None:
        self._data, self._prefix, self._passed = data, prefix, passed
        self._size = _GROUP if data.lengths is None else _GROUP_OF_TEXTS
        self._order = (
            np.arange(data.examples) if data.lengths is None else np.argsort(data.lengths, kind="stable")
        )
        self._groups = np.argsort(self._order) // self._size
        self._is_done = np.zeros(math.ceil(data.examples / self._size), bool)
        self._stored: Arrays | None = None

    def read(self, rows: Array, _: Seed) -> Arrays:
        for group in np.unique(self._groups[rows]):
            if not self._is_done[group] and self._stored != {}:
                self._fill(group)
        if not self._stored:
            return self._computed(rows)
        return {name: np.asarray(store[rows]) for name, store in self._stored.items()}

    def _fill(self, group: int) -> None:
        rows = self._order[group * self._size : (group + 1) * self._size]
        found = self._computed(rows)
        if self._stored is None:
            total = self._data.examples * sum(x[0].nbytes for x in found.values())
            self._stored = (
                {} if total > MOST_BYTES else {name: self._store(x, total) for name, x in found.items()}
            )
        for name, store in self._stored.items():
            store[rows] = found[name]
        self._is_done[group] = True

    def _store(self, like: Array, total: int) -> Any:
        shape = (self._data.examples, *like.shape[1:])
        return np.empty(shape, like.dtype) if total <= IN_MEMORY_BYTES else _OnDisk(shape[1:], like.dtype)

    def _computed(self, rows: Array) -> Arrays:
        batch = self._data.batch(rows)
        try:
            return self._prefix.run(batch) | {name: batch[name] for name in self._passed}
        except RunError as error:
            raise AutodiffError(
                f"The model cannot run {self._data.name}: {error}. Check the data's shapes."
            ) from error


class _OnDisk:
    """Rows in a temporary file. Unlike a mapped one, it reports a full disk, and takes no memory."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._row = np.dtype((dtype, shape))
        self._file = tempfile.TemporaryFile(prefix="autodiff-features-", buffering=0)  # noqa: SIM115

    def __setitem__(self, rows: Array, values: Array) -> None:
        try:
            for row, value in zip(rows.tolist(), values, strict=True):
                self._file.seek(row * self._row.itemsize)
                value.tofile(self._file)
        except OSError as error:
            raise AutodiffError(
                f"Cannot cache the frozen layers' results in '{tempfile.gettempdir()}': {error}. "
                "Free some space, or name another folder in TMPDIR."
            ) from error

    def __getitem__(self, rows: Array) -> Array:
        found = []
        for row in rows.tolist():
            self._file.seek(row * self._row.itemsize)
            found.append(np.fromfile(self._file, self._row, 1))
        return np.concatenate(found)
