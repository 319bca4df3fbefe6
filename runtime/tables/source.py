"""What the reader of each format gives to a table."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

# A row's number, its cells, and about how many characters reading it has put in memory.
Row = tuple[int, Sequence[object], int]


@dataclass(frozen=True)
class RowSource:
    """`rows` takes the positions of the wanted columns. Other cells need only show if they are empty."""

    header: Sequence[str]
    rows: Callable[[Collection[int]], Iterator[Row]]
    # By position, for columns that hold the numbers of classes.
    class_names: Mapping[int, Sequence[str]] = field(default_factory=dict)
    # Spreadsheets write semicolons where the decimal mark is a comma, so 1.234 may then be a whole number.
    semicolons: bool = False


def is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and cell != cell)


def without_nulls(cell: object) -> object:
    """Drop the null fields of structs: Arrow gives each struct of a column the keys of all of them."""
    if isinstance(cell, dict):
        return {key: without_nulls(value) for key, value in cell.items() if value is not None}
    if isinstance(cell, list):
        return [without_nulls(item) for item in cell]
    return cell
