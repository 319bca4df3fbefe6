"""Columns of a table of text that play no role, and yet look as if they should."""

from __future__ import annotations

import shlex

from onnx_autodiff.runtime.tables.roles import Roles
from onnx_autodiff.runtime.tables.source import is_empty
from onnx_autodiff.runtime.tables.synonyms import SCHEMAS, is_index, is_named_like_text, is_verdict, key
from onnx_autodiff.runtime.tables.table import Table

# Names, sources and the names of classes are mostly shorter.
_WORDS_OF_A_TEXT = 3


def leftover_warnings(table: Table, roles: Roles) -> list[str]:
    """Return a warning for each unused column that holds text, or that says which rows are good."""
    unused = [column for column in roles.unused if not is_index(column)]
    if not unused:
        return []
    warnings, first = [], next(table.rows(unused))
    for column in unused:
        finding = f"The column '{column}' of {table.name} is not used"
        cells = [cell for cell in first.cells[column] if not is_empty(cell)]
        if is_verdict(column) and roles.columns.keys().isdisjoint({"label", "score"}):
            warnings.append(f"{finding}, so every row counts as a good example. Delete any bad ones.")
        elif _holds_text(column, cells):
            warnings.append(f"{finding}, so the model never sees its text. {_advice(column, roles)}")
    return warnings


def _holds_text(column: str, cells: list[object]) -> bool:
    texts = [cell for cell in cells if isinstance(cell, str)]
    if not texts or key(column).startswith("label"):
        return False
    long = sum(len(text.split(maxsplit=_WORDS_OF_A_TEXT)) >= _WORDS_OF_A_TEXT for text in texts)
    return is_named_like_text(column) or long > len(cells) / 2


def _advice(column: str, roles: Roles) -> str:
    spare = SCHEMAS[roles.kind].optional
    if spare is not None and spare not in roles.columns:
        return f"If it should, add --column {shlex.quote(f'{spare}={column}')}."
    if roles.kind in ("completions", "chats"):
        return "If it should, make it part of the `prompt`, or a turn of the `messages`."
    return "If it should, join it to another column."
