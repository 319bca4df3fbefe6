"""Tables that Python holds: columns, rows, and the frames of pandas, polars, pyarrow and datasets."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.runtime.tables.columnar import read_arrow
from onnx_autodiff.runtime.tables.source import Row, RowSource, without_nulls

_SLICE_ROWS = 512


def holds_table(data: object) -> bool:
    """Tell a table from a dict of arrays, in which each example has an array of numbers."""
    if isinstance(data, Mapping):
        if any(map(_is_dataset, data.values())):
            return True
        firsts = [_cells(column, 0, 1) for column in data.values() if _is_column(column)]
        cells = [cell for first in firsts for cell in first]
        if any(isinstance(cell, str) or _is_chat(cell) for cell in cells):
            return True
        return len(firsts) == len(data) > 0 and not any(isinstance(cell, list | tuple) for cell in cells)
    if isinstance(data, list | tuple):
        return not data or isinstance(data[0], Mapping)
    return _is_dataset(data) or hasattr(data, "__arrow_c_stream__")


def read_object(data: Any, name: str) -> RowSource:
    if _is_dataset(data):
        return _dataset(data)
    if isinstance(data, list | tuple):
        return _records(data, name)
    if isinstance(data, Mapping) and any(map(_is_dataset, data.values())):
        raise AutodiffError(f"The data has the splits {quoted(map(str, data))}. Pass one of them.")
    # pandas' own stream needs pyarrow, and fails on a column of mixed types.
    if isinstance(data, Mapping) or (hasattr(data, "iloc") and hasattr(data, "columns")):
        return _columns(list(data.items()), name)
    if hasattr(data, "__arrow_c_stream__") and not hasattr(data, "dtype"):
        return read_arrow(data, name)
    raise AutodiffError(
        f"A {type(data).__name__} is not a table. "
        "Pass a path, a dict of columns, a list of dicts or a data frame."
    )


def _is_dataset(data: object) -> bool:
    return all(hasattr(data, attribute) for attribute in ("features", "with_format", "iter"))


def _is_column(column: Any) -> bool:
    if isinstance(column, str | bytes | Mapping) or getattr(column, "ndim", 1) != 1:
        return False
    return hasattr(column, "__len__") and hasattr(column, "__getitem__")


def _is_chat(cell: object) -> bool:
    return isinstance(cell, list | tuple) and any(isinstance(turn, Mapping) for turn in cell)


def _cells(column: Any, start: int, stop: int) -> list[object]:
    """Return a slice of a column as plain Python values."""
    if hasattr(column, "iloc"):
        part = column.iloc[start:stop]
        cells = [None if missing else cell for cell, missing in zip(part.tolist(), part.isna(), strict=True)]
    else:
        part = column[start:stop]
        method = next((name for name in ("to_pylist", "to_list", "tolist") if hasattr(part, name)), None)
        cells = getattr(part, method)() if method else part
    return [_plain(cell) for cell in cells]


def _plain(cell: object) -> object:
    if isinstance(cell, np.ndarray | np.generic):  # pandas holds Arrow's lists as arrays.
        return without_nulls(cell.tolist())
    return None if type(cell).__name__ in ("NAType", "NaTType") else cell


def _columns(columns: Sequence[tuple[object, Any]], name: str) -> RowSource:
    for key, column in columns:
        if not _is_column(column):
            raise AutodiffError(f"The column '{key}' of {name} must be a list, with one cell for each row.")
        if len(column) != len(columns[0][1]):
            raise AutodiffError(
                f"The columns of {name} differ in length: '{columns[0][0]}' has {len(columns[0][1]):,} rows, "
                f"and '{key}' has {len(column):,}."
            )

    def rows(_: object) -> Iterator[Row]:
        for start in range(0, len(columns[0][1]), _SLICE_ROWS):
            part = [_cells(column, start, start + _SLICE_ROWS) for _, column in columns]
            yield from zip(itertools.count(start + 1), zip(*part, strict=True), itertools.repeat(0))

    return RowSource([str(key) for key, _ in columns], rows)


def _records(records: Sequence[Any], name: str) -> RowSource:
    keys: dict[object, object] = {}
    for number, record in enumerate(records, 1):
        if not isinstance(record, Mapping):
            raise AutodiffError(f"Row {number} of {name} is a {type(record).__name__}, not a dict.")
        keys.update(record)

    def rows(_: object) -> Iterator[Row]:
        for number, record in enumerate(records, 1):
            yield number, [_plain(record.get(key)) for key in keys], 0

    return RowSource([str(key) for key in keys], rows)


def _dataset(dataset: Any) -> RowSource:
    """The Arrow table under a Dataset knows nothing of its selection or shuffle, so it is iterated."""
    if not hasattr(dataset, "__len__"):
        raise AutodiffError("A streamed dataset cannot be read twice. Load it without streaming=True.")
    header = list(dataset.features)
    names = {at: kind.names for at, kind in enumerate(dataset.features.values()) if hasattr(kind, "int2str")}

    def rows(wanted: Collection[int]) -> Iterator[Row]:
        numbers = itertools.count(1)
        for batch in dataset.with_format(None).iter(_SLICE_ROWS):
            for cells in zip(*(batch[column] for column in header), strict=True):
                size = sum([len(str(cells[at])) for at in wanted])
                yield next(numbers), [without_nulls(cell) for cell in cells], size

    return RowSource(header, rows, names)
