"""What the reader of tables takes on. Each bound lies well above real use; docs/tables.md lists them."""

from __future__ import annotations

from onnx_autodiff.compiler.errors import AutodiffError

# In characters. A long novel has 3 million.
MAX_ROW_SIZE = 2**23
MAX_COLUMNS = 20_000
# DuckDB's own buffers. Of a Parquet file it holds one row group's pages.
MAX_READER_BYTES = 2**30

# A chunk ends at whichever of these it reaches first.
CHUNK_ROWS = 4096
CHUNK_CELLS = 2**18
CHUNK_CHARACTERS = 2**23


def too_long(place: str) -> AutodiffError:
    return AutodiffError(f"{place} is over the limit for a row, {MAX_ROW_SIZE:,} characters. Split it up.")


def require_few_columns(name: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise AutodiffError(
            f"The table {name} has more than {MAX_COLUMNS:,} columns, which is the limit. "
            "Save wide data as arrays, in an .npz file."
        )
