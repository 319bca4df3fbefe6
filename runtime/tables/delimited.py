"""CSV and TSV files, through DuckDB.

Left to itself, its sniffer settles on whatever dialect makes a sample of rows consistent: it skips first
rows, takes `#` for a comment and apostrophes for quotes, and reads a file with one bad row as one column.
So it is shown the header alone, to find the separator, and the rows are held to that and to RFC 4180's
quoting.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import counted, quoted
from onnx_autodiff.runtime.tables.database import ReadError, connect, pattern, stream
from onnx_autodiff.runtime.tables.limits import MAX_ROW_SIZE, require_few_columns, too_long
from onnx_autodiff.runtime.tables.source import Row, Source
from onnx_autodiff.runtime.tables.text_file import TextFile, utf8_copy

_OPTIONS = f"""
    header = false, skip = 0, comment = '', quote = '"', escape = '"', strict_mode = true, parallel = false,
    hive_partitioning = false, max_line_size = {MAX_ROW_SIZE}, buffer_size = {2 * MAX_ROW_SIZE}
"""
# No unquoted cell is a line feed, so NULL only stands for the cells that a short row lacks.
_ROWS = f"""
    SELECT * FROM read_csv(
        ?, delim = ?, columns = ?, auto_detect = false, null_padding = true, nullstr = chr(10),
        allow_quoted_nulls = false, {_OPTIONS}
    )
"""
# With one column, commas are part of the text.
_NO_SEPARATOR = "\x1f"
_MOST_HEADER_LINES = 20
_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)
_QUOTING = (
    'A cell that starts with a quote must end with one, and a quote inside it is doubled: "say ""hi""".'
)


def read_delimited(file: TextFile) -> Source:
    with utf8_copy(_header_lines(file)) as copy, connect(file.name, copy) as database:
        sniff = f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, all_varchar = true, {_OPTIONS})"
        ((separator, width),) = database.execute(sniff, [pattern(copy)]).fetchall()
        require_few_columns(file.name, width)
        separator = separator if width > 1 else _NO_SEPARATOR
        first, *_ = database.execute(_ROWS, [pattern(copy), separator, _text_columns(width)]).fetchall()
    table = _Delimited(file, separator, [name or "" for name in first])
    return Source(table.header, lambda _: table.rows(), semicolons=separator == ";")


def _header_lines(file: TextFile) -> list[str]:
    """The first line that holds anything, and those over which a quoted name runs on."""
    lines = itertools.dropwhile(lambda line: not line.strip(",;\t \n"), file.lines())
    header: list[str] = []
    for line in itertools.islice(lines, _MOST_HEADER_LINES):
        header.append(line)
        if "".join(header).count('"') % 2 == 0:
            return header
    if not header:
        raise AutodiffError(f"The table {file.name} is empty.")
    return header[:1]


def _text_columns(width: int) -> dict[str, str]:
    return {f"c{position}": "VARCHAR" for position in range(width)}


@dataclass(frozen=True)
class _Delimited:
    file: TextFile
    separator: str
    header: Sequence[str]

    def rows(self) -> Iterator[Row]:
        width, names = len(self.header), [name.strip() for name in self.header]
        below_header = False
        first_by_ending: dict[bool, int] = {}
        last: Row | None = None
        for number, cells, text in self._records():
            if not text or text.isspace():
                continue
            if cells[width - 1] is None or (cells[width] or "").strip():
                raise self._wrong_width(number, "fewer" if cells[width - 1] is None else "more")
            # Some programs end every row with a separator. On a few rows, it is a separator inside a cell.
            if below_header:
                first_by_ending.setdefault(cells[width] is not None, number)
            if len(first_by_ending) > 1:
                raise self._wrong_width(first_by_ending[True], "more")
            cells = cells[:width]
            if not below_header:
                below_header = True
            elif width > 1 and cells[0].strip() == names[0] and [cell.strip() for cell in cells] == names:
                raise AutodiffError(f"Row {number} of {self.file.name} repeats the header. Delete it.")
            else:
                yield (last := (number, cells, len(text)))
        if last and _is_total([str(cell) for cell in last[1]]):
            raise AutodiffError(
                f"Row {last[0]} of {self.file.name}, the last, looks like a row of totals. "
                "Delete it, or move it up if it is an example."
            )

    def _records(self) -> Iterator[tuple[int, Sequence[str], str]]:
        """Yield each record's number, its cells with a spare one, and their text.

        DuckDB passes over blank lines without a trace. Walking the lines alongside counts them, and shows
        that every line went into some record.
        """
        columns = _text_columns(len(self.header) + 1)
        number = 0
        try:
            with (
                utf8_copy(self.file.lines()) as copy,
                copy.open(encoding="utf-8") as lines,
                connect(self.file.name, copy) as database,
            ):
                for cells in stream(database, _ROWS, [pattern(copy), self.separator, columns]):
                    number += 1
                    while (line := next(lines, "")) == "\n":
                        number += 1
                    text = "".join(filter(None, cells))
                    if "\n" in text:
                        self._check_run_on(number, [line, *itertools.islice(lines, text.count("\n"))])
                    yield number, cells, text
                for line in lines:
                    number += 1
                    if line.strip():
                        raise self._bad_quotes(number)
        except ReadError as error:
            raise self._explained(error) from error

    def _check_run_on(self, number: int, lines: Sequence[str]) -> None:
        """Many TSV files quote nothing, and two stray quotes would join their rows into one cell."""
        if self.separator == "\t" and all(line.count("\t") == len(self.header) - 1 for line in lines):
            raise AutodiffError(
                f"Row {number} of {self.file.name} has a quote that runs on over {len(lines)} lines, each of "
                f"which could be a row of its own. {_QUOTING} If it is one row, save the table with commas."
            )

    def _explained(self, error: ReadError) -> AutodiffError:
        found = re.search(r"CSV Error on Line: (\d+)", error.report)
        if not found:
            return error
        number = int(found[1])
        if "Maximum line size" in error.report:
            return AutodiffError(f"{too_long(f'Row {number} of {self.file.name}')} Or is a quote left open?")
        if "Expected Number of Columns" in error.report:
            return self._wrong_width(number, "more")
        return self._bad_quotes(number) if "unterminated quote" in error.report else error

    def _bad_quotes(self, number: int) -> AutodiffError:
        return AutodiffError(f"Row {number} of {self.file.name} has a stray or unclosed quote. {_QUOTING}")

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
