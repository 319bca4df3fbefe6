"""CSV and TSV files: DuckDB finds the separator, and the csv module streams the rows.

DuckDB's sniffer settles on whatever dialect makes its sample consistent: it skips first rows, takes `#` for a
comment and apostrophes for quotes, and reads a file with one bad row as one column. So it is shown the header
alone, and the rows are held to that and to RFC 4180's quoting. Its own scan would hold 2,048 rows of any size
at a time, and pass over blank lines without counting them.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import counted, quoted
from onnx_autodiff.runtime.tables.database import connect, pattern
from onnx_autodiff.runtime.tables.limits import MAX_ROW_SIZE, too_long
from onnx_autodiff.runtime.tables.source import Row, RowSource, is_empty
from onnx_autodiff.runtime.tables.text_file import TextFile, utf8_copy

_SNIFF = """
    SELECT Delimiter, len(Columns) FROM sniff_csv(
        ?, header = false, skip = 0, comment = '', quote = '', all_varchar = true, hive_partitioning = false
    )
"""
_SNIFFED_CHARACTERS = 1000
# Quoted names may hold line breaks.
_HEADER_LINES = 10
# With one column, commas are part of the text. This is a noncharacter.
_NO_SEPARATOR = "\uffff"
_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)
_QUOTING = 'A cell that starts with a quote must end with one, and a quote inside is doubled: "a ""b"" c".'


def read_delimited(file: TextFile) -> RowSource:
    with utf8_copy([_header_text(file)]) as copy, connect(file.name, copy) as database:
        ((separator, width),) = database.execute(_SNIFF, [pattern(copy)]).fetchall()
    table = _Delimited(file, separator if width > 1 else _NO_SEPARATOR)
    # A space after each separator of the header, as in `text, label`, is the file's style.
    header = table.first_record()
    table = replace(table, spaced=len(header) > 1 and all(name.startswith(" ") for name in header[1:]))
    table = replace(table, header=table.first_record())
    return RowSource(table.header, lambda _: table.rows(), semicolons=table.separator == ";")


def _header_text(file: TextFile) -> str:
    """Return the start of the first row that holds anything, with a letter in place of each quoted name."""
    lines = itertools.dropwhile(lambda line: not line.strip(",;\t \n"), file.lines())
    start = "\n".join(
        line.rstrip("\n")[:_SNIFFED_CHARACTERS] for line in itertools.islice(lines, _HEADER_LINES)
    )
    if not start:
        raise AutodiffError(f"The table {file.name} is empty.")
    return re.sub(r'(?<!\w)"[^"]*"', "x", start).partition("\n")[0] + "\n"


@dataclass(frozen=True)
class _Delimited:
    file: TextFile
    separator: str
    spaced: bool = False
    header: Sequence[str] = ()

    def first_record(self) -> Sequence[str]:
        return next((cells for _, cells, _ in self._records()), [])

    def rows(self) -> Iterator[Row]:
        width, names = len(self.header), [name.strip() for name in self.header]
        first_by_width: dict[int, int] = {}
        last = None
        for number, cells, size in itertools.islice(self._records(), 1, None):
            if len(cells) < width or not all(map(is_empty, cells[width:])):
                raise self._wrong_width(number, "fewer" if len(cells) < width else "more")
            # Some programs end every row with a separator. On a few rows, it is a separator inside a cell.
            first_by_width.setdefault(len(cells), number)
            if len(first_by_width) > 1:
                raise self._wrong_width(first_by_width[max(first_by_width)], "more")
            del cells[width:]
            if width > 1 and cells[0].strip() == names[0] and [cell.strip() for cell in cells] == names:
                raise AutodiffError(f"Row {number} of {self.file.name} repeats the header. Delete it.")
            last = number, cells
            yield number, cells, size
        if last and _is_total(last[1]):
            raise AutodiffError(
                f"Row {last[0]} of {self.file.name}, the last, looks like a row of totals. "
                "Delete it, or move it up if it is an example."
            )

    def _records(self) -> Iterator[tuple[int, list[str], int]]:
        """Yield the number, the cells and the size of each record that holds anything."""
        number, size = 1, 0
        lines: list[str] = []

        def read_lines() -> Iterator[str]:
            nonlocal size
            for line in self.file.lines():
                size += len(line)
                if size > MAX_ROW_SIZE:
                    row = f"Row {number} of {self.file.name}, which may have an unclosed quote,"
                    raise too_long(row)
                lines.append(line)
                yield line

        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))
        reader = csv.reader(read_lines(), delimiter=self.separator, skipinitialspace=self.spaced, strict=True)
        try:
            for cells in reader:
                if len(lines) > 1:
                    self._check_run_on(number, lines)
                if not all(map(is_empty, cells)):
                    yield number, cells, size
                number, size = number + 1, 0
                lines.clear()
        except csv.Error as error:
            raise AutodiffError(
                f"Row {number} of {self.file.name} has a stray or unclosed quote. {_QUOTING}"
            ) from error

    def _check_run_on(self, number: int, lines: Sequence[str]) -> None:
        """Many TSV files quote nothing, and two stray quotes would join their rows into one cell."""
        if self.separator == "\t" and all(line.count("\t") == len(self.header) - 1 for line in lines):
            raise AutodiffError(
                f"Row {number} of {self.file.name} has a quote that runs on over {len(lines)} lines, each of "
                f"which could be a row of its own. {_QUOTING} If it is one row, save the table with commas."
            )

    def _wrong_width(self, number: int, comparison: str) -> AutodiffError:
        advice = (
            f"Put quotes around a cell that holds {self.separator!r}"
            if comparison == "more"
            else "Fill in what is missing, and put quotes around a cell that holds a line break"
        )
        return AutodiffError(
            f"Row {number} of {self.file.name} has {comparison} cells than the header, which names "
            f"{counted(len(self.header), 'column')}: {quoted(self.header)}. {advice}. "
            "Delete any title or notes above or below the table."
        )


def _is_total(cells: Sequence[str]) -> bool:
    first, *rest = [cell for cell in cells if cell.strip()]
    return bool(_TOTAL.fullmatch(first) and rest) and not any(map(str.isalpha, "".join(rest)))
