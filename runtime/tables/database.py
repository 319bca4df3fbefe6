"""A DuckDB connection that can read one local file and do nothing else."""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.extras import require_extra
from onnx_autodiff.runtime.tables.limits import MAX_READER_BYTES

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_FETCHED_ROWS = 64


class ReadError(AutodiffError):
    """DuckDB could not read a table. `report` is all that it said."""

    def __init__(self, name: str, report: str) -> None:
        super().__init__(f"Cannot read {name}: {report.strip().splitlines()[0].rstrip('.')}.")
        self.report = report


def pattern(path: Path) -> str:
    """Return the glob that matches `path` alone: DuckDB takes every name for one."""
    return glob.escape(str(path))


@contextlib.contextmanager
def connect(name: str, path: Path | None = None) -> Iterator[DuckDBPyConnection]:
    """Open a database in memory that may read only `path`, an absolute one. Its errors become `ReadError`."""
    require_extra("data", "duckdb", f"Reading {name}")
    import duckdb

    settings: dict[str, Any] = {
        "threads": 1,
        "memory_limit": f"{MAX_READER_BYTES}B",
        "temp_directory": "",
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    try:
        with contextlib.closing(duckdb.connect(":memory:", config=settings)) as database:
            if path:
                database.execute("SET allowed_paths = ?", [[str(path), pattern(path)]]).fetchall()
            for setting in "enable_progress_bar", "enable_external_file_cache", "enable_external_access":
                database.execute(f"SET {setting} = false").fetchall()
            yield database
    except duckdb.Error as error:
        if isinstance(error, duckdb.OutOfMemoryException):
            raise AutodiffError(
                f"Reading {name} takes more than the limit of {MAX_READER_BYTES // 2**20:,} MiB. "
                "Save it in smaller row groups, or as JSON Lines."
            ) from error
        raise ReadError(name, str(error)) from error


def stream(database: DuckDBPyConnection, query: str, parameters: object = ()) -> Iterator[tuple[Any, ...]]:
    result = database.execute(query, parameters)
    while rows := result.fetchmany(_FETCHED_ROWS):
        yield from rows
