"""Writing a model's answers as a CSV file that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Sequence
from numbers import Number
from pathlib import Path

from onnx_autodiff.compiler.files.atomic import staged


def write_predictions(
    path: Path | str, columns: Sequence[str], rows: Iterable[Sequence[object]], *, inputs: Iterable[Path] = ()
) -> None:
    """Write `rows` as they come. The file appears whole or not at all, and never replaces one of `inputs`."""
    path = Path(path)
    with (
        staged([path], inputs=inputs) as draft,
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
