"""What one cell means as a text, a label or a chat."""

from __future__ import annotations

import json
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.runtime.tables.limits import MAX_ROW_SIZE

_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython", "environment")
_SPEAKERS = {role: role for role in _ROLES} | {"human": "user", "observation": "tool"}
_SPEAKERS |= dict.fromkeys(["gpt", "bot", "model", "ai"], "assistant")
_CHAT = 'A chat is a list of turns in JSON, such as [{"role": "user", "content": "Hi"}]'


class BadCell(Exception):
    """Completes the sentence "Row 7 has ...". The chunk adds the row and the column."""

    def __init__(self, found: str, advice: str) -> None:
        self.found, self.advice = found, advice


def shown(cell: object) -> str:
    text = repr(cell[:60] if isinstance(cell, str) else cell)
    return text if len(text) <= 50 else f"{text[:47]}..."


def as_text(cell: object) -> str:
    if isinstance(cell, str):
        _require_short(len(cell))
        try:
            cell.isascii() or cell.encode()
        except UnicodeEncodeError:
            raise BadCell("half of a character, a lone surrogate,", "Mend or delete it") from None
        return cell
    if isinstance(cell, bool):
        return "true" if cell else "false"
    if isinstance(cell, int | float | Decimal):
        return str(cell)
    raise BadCell(f"the {type(cell).__name__} {shown(cell)}", "It must be one text or number")


def as_label(cell: object) -> str:
    if isinstance(cell, float | Decimal) and float(cell).is_integer():
        return str(int(cell))
    # Accents look the same whether or not they are characters of their own, and must not make two classes.
    return unicodedata.normalize("NFC", as_text(cell).strip())


def as_chat(cell: object) -> list[dict[str, Any]]:
    if isinstance(cell, str):
        try:
            cell = json.loads(as_text(cell))
        except (ValueError, RecursionError):
            raise BadCell(f"{shown(cell)}, which is not JSON,", _CHAT) from None
    if not isinstance(cell, list | tuple) or not cell:
        raise BadCell(shown(cell), _CHAT)
    turns = [_as_turn(turn, number) for number, turn in enumerate(cell, 1)]
    _require_short(sum(len(turn["content"]) for turn in turns))
    return turns


def _as_turn(given: object, number: int) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise BadCell(f"{shown(given)} as turn {number}", _CHAT)
    turn = {key: value for key, value in given.items() if value is not None}
    role = turn.pop("role" if "role" in turn else "from", None)
    content = turn.pop("content" if "content" in turn else "value", "" if turn.get("tool_calls") else None)
    if not isinstance(role, str) or not role.strip():
        raise BadCell(f"no 'role' for turn {number}", _CHAT)
    if content is None:
        raise BadCell(f"no 'content' for turn {number}", _CHAT)
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise BadCell(f"something other than text in turn {number}", "Only text can be trained on")
        content = "".join(part["text"] for part in content)
    # A misspelt "assistant" would leave its turn out of the loss.
    if (speaker := _SPEAKERS.get(role.strip().lower())) is None:
        raise BadCell(f"the role {shown(role)} for turn {number}", f"The roles are {quoted(_ROLES)}")
    return {"role": speaker, "content": as_text(content), **turn}


def _require_short(characters: int) -> None:
    if characters > MAX_ROW_SIZE:
        advice = f"The limit for a row is {MAX_ROW_SIZE:,}. Split it up"
        raise BadCell(f"{characters:,} characters", advice)
