"""Turning a file's bytes into text."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.runtime.tables.limits import MAX_ROW_SIZE, too_long

_ENCODING_ADVICE = (
    "Save it as UTF-8, or name its encoding, as in --encoding cp1252 (Excel's CSV on Western Windows) "
    "or --encoding utf-16 (its Unicode text)."
)


@dataclass(frozen=True)
class TextFile:
    path: Path
    name: str
    encoding: str

    def __post_init__(self) -> None:
        try:
            " ".encode(self.encoding)
        except (LookupError, ValueError) as error:
            raise UsageError(f"--encoding: '{self.encoding}' is not a known encoding of text.") from error

    def lines(self) -> Iterator[str]:
        """Yield the lines without byte-order marks. Each line end becomes a line feed."""
        number = 1
        try:
            with self.path.open(encoding=self.encoding) as file:
                while line := file.readline(MAX_ROW_SIZE + 1):
                    if len(line) > MAX_ROW_SIZE:
                        raise too_long(f"Line {number} of {self.name}")
                    if number == 1 and "\0" in line[:4]:
                        raise self._undecodable(1)
                    yield line.removeprefix("\ufeff")
                    number += 1
        except UnicodeDecodeError as error:
            raise self._undecodable(number + error.object.count(b"\n", 0, error.start)) from error
        except UnicodeError as error:
            raise self._undecodable(number) from error

    def pieces(self) -> Iterator[str]:
        """Yield the text in pieces of a bounded size, for a format whose lines are not its rows."""
        try:
            with self.path.open(encoding=self.encoding) as file:
                yield file.read(1).removeprefix("\ufeff")
                while piece := file.read(2**16):
                    yield piece
        except UnicodeError as error:
            raise AutodiffError(f"{self.name} is not {self.encoding} text. {_ENCODING_ADVICE}") from error

    def _undecodable(self, line: int) -> AutodiffError:
        return AutodiffError(f"Line {line} of {self.name} is not {self.encoding} text. {_ENCODING_ADVICE}")


@contextlib.contextmanager
def utf8_copy(text: Iterable[str]) -> Iterator[Path]:
    """Write `text` to a temporary file. Without extensions, DuckDB reads few encodings itself."""
    with tempfile.TemporaryDirectory(prefix="autodiff-table-") as folder:
        copy = Path(folder, "table").resolve()
        with copy.open("w", encoding="utf-8", newline="") as file:
            file.writelines(text)
        yield copy
