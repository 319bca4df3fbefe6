"""Prepares the next batch on a thread of its own while a step runs."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor

from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.data.dataset import Dataset, Seed
from onnx_autodiff.runtime.data.readers import Arrays


class Prefetcher:
    """Only one batch is read at a time. An error surfaces when its batch is asked for."""

    def __init__(self, data: Dataset, *, is_on: bool) -> None:
        self._data, self._worker = data, ThreadPoolExecutor(1, "autodiff-data") if is_on else None
        self._ahead: dict[tuple[bytes, Seed], Future[Arrays]] = {}

    def batch(self, rows: Array, seed: Seed) -> Arrays:
        if self._worker is None:
            return self._data.batch(rows, seed)
        return (
            self._ahead.pop((rows.tobytes(), seed), None) or self._worker.submit(self._data.batch, rows, seed)
        ).result()

    def expect(self, parts: list[Array], seed: Seed) -> None:
        """Start on the batches that will be asked for next, and forget any others."""
        if (worker := self._worker) is not None:
            self._ahead = {
                (rows.tobytes(), seed): worker.submit(self._data.batch, rows, seed) for rows in parts
            }
