"""A table of any format, streamed in chunks of rows."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.runtime.tables import limits
from onnx_autodiff.runtime.tables.chunk import Chunk
from onnx_autodiff.runtime.tables.columnar import read_parquet
from onnx_autodiff.runtime.tables.decimals import Notation
from onnx_autodiff.runtime.tables.delimited import read_delimited
from onnx_autodiff.runtime.tables.in_memory import holds_table, read_object
from onnx_autodiff.runtime.tables.json_rows import read_json, read_json_lines
from onnx_autodiff.runtime.tables.source import RowSource, is_empty
from onnx_autodiff.runtime.tables.text_file import TextFile

__all__ = ["Chunk", "Table", "is_table", "open_table"]

_TEXT_READERS = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
}
_FORMATS = (*_TEXT_READERS, ".parquet")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_PACKED = tuple(kind + packing for kind in _FORMATS for packing in (".gz", ".zip", ".zst", ".bz2", ".xz"))


class Table:
    """`name` is for messages, with its quotes. A column without a name is called as pandas calls it."""

    def __init__(self, source: RowSource, name: str, files: Sequence[Path] = ()) -> None:
        self.name = name
        self.files = list(files)
        self.columns = [column.strip() or f"Unnamed: {at}" for at, column in enumerate(source.header)]
        self._source = source
        if not self.columns:
            raise AutodiffError(f"The table {name} is empty.")
        limits.require_few_columns(name, len(self.columns))
        if twice := [column for column, count in Counter(self.columns).items() if count > 1]:
            raise AutodiffError(
                f"The table {name} has more than one column called {quoted(twice)}. "
                "Its first row must give each column a name of its own."
            )

    def rows(self, columns: Sequence[str]) -> Iterator[Chunk]:
        """Yield all rows but the empty ones, in order, with the cells of `columns`."""
        positions = {column: at for at, column in enumerate(self.columns)}
        if missing := [column for column in columns if column not in positions]:
            raise AutodiffError(
                f"The table {self.name} has no column {quoted(missing)}. It has {quoted(self.columns, 30)}."
            )
        wanted = {column: positions[column] for column in columns}
        names = {self.columns[at]: names for at, names in self._source.class_names.items()}
        notation = Notation(self._source.semicolons)
        found = False
        with _reading(self.name):
            for numbers, rows in self._batches(set(wanted.values())):
                found = True
                cells = {column: [row[at] for row in rows] for column, at in wanted.items()}
                yield Chunk(numbers, cells, self.name, names, notation)
        if not found:
            raise AutodiffError(f"The table {self.name} is empty: it has names of columns, but no rows.")

    def _batches(self, wanted: set[int]) -> Iterator[tuple[list[int], list[Sequence[object]]]]:
        most_rows = min(limits.CHUNK_ROWS, limits.CHUNK_CELLS // len(self.columns))
        numbers: list[int] = []
        rows: list[Sequence[object]] = []
        characters = 0
        for number, cells, size in self._source.rows(wanted):
            if is_empty(cells[0]) and all(map(is_empty, cells)):
                continue
            numbers.append(number)
            rows.append(cells)
            characters += size
            if len(rows) >= most_rows or characters >= limits.CHUNK_CHARACTERS:
                yield numbers, rows
                numbers, rows, characters = [], [], 0
        if rows:
            yield numbers, rows


def is_table(data: object) -> bool:
    """Tell whether `data` is meant as a table, be it one that `open_table` refuses, such as a spreadsheet."""
    if isinstance(data, str | os.PathLike):
        return Path(data).name.lower().endswith(_FORMATS + _SPREADSHEETS + _PACKED) and not os.path.isdir(
            data
        )
    return holds_table(data)


def open_table(data: object, encoding: str | None = None) -> Table:
    """Return the table in a file or a Python object. `encoding` is that of a text file, by default UTF-8."""
    if not isinstance(data, str | os.PathLike):
        return Table(read_object(data, "'data'"), "'data'")
    path, name = Path(data), f"'{os.fspath(data)}'"
    kind = "." + path.name.lower().rpartition(".")[2]
    if kind in _SPREADSHEETS:
        raise AutodiffError(f"{name} is a spreadsheet. Save it as CSV (UTF-8), and pass that file.")
    if path.name.lower().endswith(_PACKED):
        raise AutodiffError(f"{name} is compressed. Unpack it first.")
    if kind not in _FORMATS:
        raise AutodiffError(f"{name} is not a table: its name must end in one of {', '.join(_FORMATS)}.")
    if "://" in os.fspath(data):
        raise AutodiffError(f"{name} is not a local file. Download it first.")
    with _reading(name):
        if not path.stat().st_size or not path.is_file():
            raise AutodiffError(f"The table {name} is {'empty' if path.is_file() else 'not a regular file'}.")
        if kind == ".parquet":
            return Table(read_parquet(path, name), name, [path])
        return Table(_TEXT_READERS[kind](TextFile(path.absolute(), name, encoding or "UTF-8")), name, [path])


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Check the path, its permissions, and that the temporary folder has room for a copy."
        missing = isinstance(error, FileNotFoundError)
        raise AutodiffError(
            f"Cannot read {name}: {error.strerror}. {'Check the path.' if missing else advice}"
        ) from error
