"""Parquet files and Arrow streams, through DuckDB."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.tables.database import connect, pattern, stream
from onnx_autodiff.runtime.tables.source import Row, RowSource, without_nulls

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    Connect = Callable[[], AbstractContextManager[DuckDBPyConnection]]

_PARQUET = "read_parquet(?, hive_partitioning = false)"
# These are read as the text that a CSV file would have.
_AS_TEXT = re.compile(r"DATE|TIME[A-Z_ ]*|INTERVAL|UUID")


def read_parquet(path: Path, name: str) -> RowSource:
    path = path.resolve()
    if re.search("[\ud800-\udfff]", str(path)) or (pattern(path) != str(path) and "\\" in path.as_posix()):
        raise AutodiffError(
            f"The path of {name} has characters that the Parquet reader cannot take. Rename it."
        )
    parameters = [pattern(path)]
    with connect(name, path) as database:
        query = "SELECT value FROM parquet_kv_metadata(?) WHERE key = 'huggingface'"
        notes = [note for (note,) in database.execute(query, parameters).fetchall()]
    source = _source(lambda: connect(name, path), _PARQUET, parameters)
    names = _class_names(notes[0]) if notes else {}
    by_position = {at: names[column] for at, column in enumerate(source.header) if column in names}
    return RowSource(source.header, source.rows, by_position)


def read_arrow(data: Any, name: str) -> RowSource:
    if hasattr(data, "read_all"):  # A reader can be read only once.
        data = data.read_all()

    @contextmanager
    def registered() -> Iterator[DuckDBPyConnection]:
        with connect(name) as database:
            database.register("given", _Stream(data))
            yield database

    return _source(registered, "given", [])


class _Stream:
    """Shows DuckDB the stream alone. A frame that it recognises, it would convert through pyarrow."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._data.__arrow_c_stream__(requested_schema)


def _source(opened: Connect, relation: str, parameters: Sequence[str]) -> RowSource:
    with opened() as database:
        described = database.execute(f"DESCRIBE SELECT * FROM {relation}", parameters).fetchall()
    types = [column[1] for column in described]

    def rows(wanted: Collection[int]) -> Iterator[Row]:
        selection = ", ".join(_selected(at, kind, at in wanted) for at, kind in enumerate(types))
        query = f"SELECT {selection} FROM {relation} AS t({', '.join(f'c{at}' for at in range(len(types)))})"
        nested = any("STRUCT" in types[at] for at in wanted)
        texts = [at for at in wanted if types[at] == "VARCHAR"]
        with opened() as database:
            for number, cells in enumerate(stream(database, query, parameters), 1):
                if nested:
                    yield number, [without_nulls(cell) for cell in cells], len(str(cells))
                else:
                    yield number, cells, sum([len(cells[at] or "") for at in texts])

    return RowSource([column[0] for column in described], rows)


def _selected(position: int, kind: str, wanted: bool) -> str:
    """Columns go by position, so that no name enters the query."""
    column = f"c{position}"
    if wanted or kind in ("FLOAT", "DOUBLE"):
        return f"{column}::VARCHAR" if _AS_TEXT.fullmatch(kind) else column
    return f"left(trim({column}), 1)" if kind == "VARCHAR" else f"nullif({column} IS NULL, true)"


def _class_names(note: bytes) -> dict[str, list[str]]:
    """Return the names of each ClassLabel column, from the metadata that the datasets library writes."""
    try:
        features = json.loads(note)["info"]["features"]
        return {
            column: [str(name) for name in feature["names"]]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}
