"""Writing a model's answers as a CSV file that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Sequence
from numbers import Number
from pathlib import Path

from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.files.atomic import staged

_OTHER_FORMATS = ".tsv .json .jsonl .ndjson .parquet .arrow .xlsx .xls .ods .npy .npz .safetensors .gz .zip"


def require_csv_name(path: Path) -> None:
    """Refuse a name that promises another format."""
    if path.suffix.lower() in _OTHER_FORMATS.split():
        raise UsageError(
            f"--predictions writes CSV, not a {path.suffix} file. Name it '{path.with_suffix('.csv')}'."
        )


def write_predictions(
    path: Path | str, columns: Sequence[str], rows: Iterable[Sequence[object]], *, inputs: Iterable[Path] = ()
) -> None:
    """Write `rows` as they come. The file appears whole or not at all, and never replaces one of `inputs`."""
    path = Path(path)
    with (
        staged([path], inputs=inputs, make_parents=True) as draft,
        draft[path].open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_inert, columns))
        writer.writerows(map(_inert, row) for row in rows)


def _inert(cell: object) -> str:
    """Return the cell's text, with a leading ' where a spreadsheet would run it as a formula."""
    text = "" if cell is None else str(cell)
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula and not isinstance(cell, Number) else text
