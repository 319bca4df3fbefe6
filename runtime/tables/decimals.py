"""Numbers in cells, with a decimal point or a decimal comma."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable
from decimal import Decimal

from onnx_autodiff.runtime.tables.cells import BadCell, shown

_FRACTION = re.compile(r"[-+]?\d*([.,])\d+([eE][-+]?\d+)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_TRUTH = {"true": 1.0, "false": 0.0}
_PLAIN = "Write numbers like -1234.5, without units or marks between thousands"


class Notation:
    """The decimal mark of one table. 1,234 has two readings until a number such as 0,5 settles it."""

    def __init__(self, semicolons: bool) -> None:
        self._semicolons = semicolons
        self._mark: str | None = None

    @property
    def takes_points(self) -> bool:
        return self._mark == "." or (self._mark is None and not self._semicolons)

    def learn(self, cells: Iterable[object]) -> None:
        if self._mark is None:
            texts = (cell.strip() for cell in cells if isinstance(cell, str) and ("." in cell or "," in cell))
            fractions = (_FRACTION.fullmatch(text) for text in texts if not _MAYBE_THOUSANDS.fullmatch(text))
            self._mark = next((found[1] for found in fractions if found), None)

    def number(self, cell: object) -> float:
        value = math.nan
        with contextlib.suppress(ValueError, OverflowError):
            if isinstance(cell, str):
                value = self._parse(cell.strip())
            elif isinstance(cell, int | float | Decimal):
                value = float(cell)
        if not math.isfinite(value):
            raise BadCell(f"{shown(cell)}, which is not a finite number,", _PLAIN)
        return value

    def _parse(self, text: str) -> float:
        if text.lower() in _TRUTH:
            return _TRUTH[text.lower()]
        found = _FRACTION.fullmatch(text)
        if found and found[1] != self._mark and not (found[1] == "." and self.takes_points):
            if self._mark:
                raise BadCell(
                    f"{shown(text)}, though other numbers have the decimal mark '{self._mark}',", _PLAIN
                )
            advice = f"{_PLAIN}, and with commas between the cells" if found[1] == "." else _PLAIN
            raise BadCell(f"{shown(text)}, whose '{found[1]}' may mark decimals or thousands,", advice)
        return float(text.replace(",", ".") if found else text)


def is_words(cell: object) -> bool:
    """Tell text from a number, be it badly written."""
    if not isinstance(cell, str):
        return not isinstance(cell, int | float | Decimal)
    with contextlib.suppress(ValueError):
        float(cell.replace(",", "."))
        return False
    return cell.strip().lower() not in _TRUTH and any(map(str.isalpha, cell))
