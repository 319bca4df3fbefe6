"""Some consecutive rows of a table, and their cells as the types that a job needs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.tables.cells import BadCell, as_chat, as_label, as_text, shown
from onnx_autodiff.runtime.tables.decimals import Notation
from onnx_autodiff.runtime.tables.source import is_empty

T = TypeVar("T")
_SCALARS = {str, int, float, bool}


@dataclass(frozen=True)
class Chunk:
    """`numbers` has each row's number in its table, and `cells` each wanted column as it was read."""

    numbers: Sequence[int]
    cells: Mapping[str, Sequence[object]]
    table_name: str
    class_names: Mapping[str, Sequence[str]]
    notation: Notation

    def __len__(self) -> int:
        return len(self.numbers)

    def texts(self, column: str) -> list[str]:
        """Return the texts as typed, spaces included."""
        return self._converted(column, as_text)

    def labels(self, column: str) -> list[str]:
        """Return the labels as typed, less surrounding spaces. Class numbers give their names."""
        if (names := self.class_names.get(column)) is None:
            return self._converted(column, as_label)

        def named(cell: object) -> str:
            if not isinstance(cell, int) or not 0 <= cell < len(names):
                raise BadCell(f"{shown(cell)}, which stands for no label,", "Label the row, or delete it")
            return as_label(names[cell])

        return self._converted(column, named)

    def messages(self, column: str) -> list[list[dict[str, Any]]]:
        """Return the chats. Each turn has `role` and `content`, both text, and whatever else it was given."""
        return self._converted(column, as_chat)

    def floats(self, columns: Sequence[str]) -> NDArray[np.float64]:
        """Return finite numbers, of shape [rows, columns]."""
        self.notation.learn(itertools.chain.from_iterable(self.cells[column] for column in columns))
        result = np.empty((len(self), len(columns)))
        for position, column in enumerate(columns):
            result[:, position] = self._floats(column)
        return result

    def _floats(self, column: str) -> NDArray[np.float64]:
        cells = self.cells[column]
        if self.notation.takes_points and set(map(type, cells)) <= _SCALARS:
            with contextlib.suppress(ValueError, OverflowError):
                if np.isfinite(values := np.array(cells, dtype=object).astype(np.float64)).all():
                    return values
        return np.array(self._converted(column, self.notation.number))

    def _converted(self, column: str, convert: Callable[[object], T]) -> list[T]:
        values: list[T] = []
        try:
            for cell in self.cells[column]:
                if is_empty(cell):
                    raise BadCell("nothing", "Fill it in, or delete the row")
                values.append(convert(cell))
        except BadCell as bad:
            place = f"Row {self.numbers[len(values)]} of {self.table_name}"
            raise AutodiffError(f"{place} has {bad.found} in the column '{column}'. {bad.advice}.") from None
        return values
