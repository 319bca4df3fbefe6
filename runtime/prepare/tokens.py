"""Tokenized examples: stored in flat arrays, and padded into batches."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from onnx_autodiff.compiler.errors import AutodiffError

Side = Literal["left", "right"]
Rows = Sequence[int] | NDArray[np.integer[Any]]

_CHUNK_TOKENS = 2**20


class BadExample(AutodiffError):
    """One example cannot be prepared. `index` is its place in the list that was given."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(f"Example {index + 1:,}: {reason}")
        self.index = index
        self.reason = reason


@dataclass(slots=True)
class Encoded:
    ids: list[int]
    type_ids: list[int] | None = None  # None where all are 0.
    counted: list[bool] | None = None  # The tokens that a token loss counts. None where it counts all.
    was_cut: bool = False


@dataclass(frozen=True)
class Padded:
    """Arrays of shape [rows, width]. Padding has mask 0 and type 0, and is not counted."""

    ids: NDArray[np.int64]
    mask: NDArray[np.int64]
    type_ids: NDArray[np.int64]
    counted: NDArray[np.bool_]


class _Marks:
    """One byte a token, stored only up to the last example that has any other than the default."""

    def __init__(self, default: int) -> None:
        self.default = default
        self.data = bytearray()

    def put(self, start: int, values: Sequence[int]) -> None:
        self.data += bytes([self.default]) * (start - len(self.data))
        self.data += bytes(values)

    def at(self, positions: NDArray[np.int64]) -> NDArray[np.uint8]:
        values = np.full(positions.shape, self.default, np.uint8)
        stored = positions < len(self.data)
        values[stored] = np.frombuffer(self.data, np.uint8)[positions[stored]]
        return values


class TokenStore:
    """Examples end to end: two bytes a token, or four beyond 65,536 ids, and eight an example."""

    def __init__(self) -> None:
        self._ids = array("H")
        self._offsets = array("q", [0])
        self._type_ids = _Marks(0)
        self._counted = _Marks(1)
        self._uncounted = array("q")
        self.cut = 0

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def extend(self, encoded: Iterable[Encoded]) -> None:
        for example in encoded:
            start = len(self._ids)
            try:
                self._ids.fromlist(example.ids)
            except OverflowError:  # `fromlist` has left the array as it was.
                self._ids = array("I", self._ids)
                self._ids.fromlist(example.ids)
            if example.type_ids is not None:
                self._type_ids.put(start, example.type_ids)
            if example.counted is not None:
                self._counted.put(start, example.counted)
            # Nothing comes before the first token, so it is never predicted.
            if len(example.ids) < 2 or (example.counted is not None and not any(example.counted[1:])):
                self._uncounted.append(len(self))
            self.cut += example.was_cut
            self._offsets.append(len(self._ids))

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The tokens of each example, as a new array."""
        return np.diff(np.asarray(self._offsets))

    @property
    def uncounted(self) -> NDArray[np.int64]:
        """The examples that give a next-token loss nothing to predict."""
        return np.array(self._uncounted, np.int64)

    @property
    def checksum(self) -> str:
        """A digest of everything that `padded` reads, whatever the pieces in which it was added."""
        digest = hashlib.sha256()
        for part in self._offsets, self._ids, self._type_ids.data, self._counted.data:
            digest.update(len(part).to_bytes(8, "little"))
            digest.update(part)
        return digest.hexdigest()

    def distinct_ids(self) -> NDArray[np.int64]:
        """Return the ids that occur, in ascending order."""
        ids = np.asarray(self._ids)
        seen = np.zeros(int(ids.max(initial=0)) + 1, bool)
        for start in range(0, len(ids), _CHUNK_TOKENS):
            seen[ids[start : start + _CHUNK_TOKENS]] = True
        return np.flatnonzero(seen)

    def padded(self, rows: Rows, pad_id: int, *, side: Side = "right", width: int | None = None) -> Padded:
        """Return `rows` as one batch, as wide as the longest of them or as `width`."""
        return padded_together([(self, rows)], pad_id, side=side, width=width)

    def _gather(self, rows: Rows) -> tuple[NDArray[Any], ...]:
        """Return the rows' lengths, and their ids, type ids and counted marks end to end."""
        offsets, index = np.asarray(self._offsets), np.asarray(rows, np.int64)
        starts = offsets[:-1][index]
        lengths = offsets[1:][index] - starts
        positions = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
        ids = np.asarray(self._ids)[positions]
        return lengths, ids, self._type_ids.at(positions), self._counted.at(positions)


def padded_together(
    parts: Iterable[tuple[TokenStore, Rows]], pad_id: int, *, side: Side = "right", width: int | None = None
) -> Padded:
    """Return one batch with the given rows of each store in turn, such as anchors and then positives."""
    gathered = [store._gather(rows) for store, rows in parts]
    lengths, ids, type_ids, counted = (np.concatenate(pieces) for pieces in zip(*gathered, strict=True))
    longest = int(lengths.max(initial=1))
    width = longest if width is None else width
    if longest > width:
        raise AutodiffError(
            f"An example has {longest:,} tokens, and the model takes {width:,}. Pass --max-length {width}."
        )
    columns = np.arange(width) if side == "right" else np.arange(width)[::-1]
    real = columns < lengths[:, None]

    def spread(values: NDArray[Any], fill: int, dtype: type) -> NDArray[Any]:
        batch: NDArray[Any] = np.full(real.shape, fill, dtype)
        batch[real] = values
        return batch

    return Padded(
        ids=spread(ids, pad_id, np.int64),
        mask=real.astype(np.int64),
        type_ids=spread(type_ids, 0, np.int64),
        counted=spread(counted, 0, bool),
    )
