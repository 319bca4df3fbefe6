"""The phrases that errors, warnings and summaries share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

_MOST_SHOWN = 8
_OPTIMIZER_SETTINGS = {
    **dict.fromkeys(["lr", "learning_rate", "learningrate", "rate"], "adamw,lr=1e-4"),
    **dict.fromkeys(["weight_decay", "wd"], "adamw,weight_decay=0.01"),
    "momentum": "sgd,momentum=0.9",
}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def abridged(items: Sequence[str], shown: int = _MOST_SHOWN) -> list[str]:
    """Return the first `shown` items, followed by "and N more" if there are others."""
    return [*items[:shown], *[f"and {len(items) - shown:,} more"] * (len(items) > shown)]


def listing(items: Sequence[str], shown: int = _MOST_SHOWN) -> str:
    """Return "a, b, c and 2 more"."""
    parts = abridged(items, shown)
    return " ".join([", ".join(parts[:shown]), *parts[shown:]])


def quoted(names: Iterable[str | None], shown: int = _MOST_SHOWN) -> str:
    return listing([f"'{name}'" for name in names], shown)


def near_names(word: str, known: Iterable[str], most: int = 1, cutoff: float = 0.6) -> list[str]:
    return difflib.get_close_matches(word, list(known), most, cutoff)


def did_you_mean(names: Sequence[str], otherwise: str = "") -> str:
    """Return a question that offers `names`, as `near_names` finds them, or `otherwise` without any."""
    return f"Did you mean {' or '.join(map(repr, names))}?" if names else otherwise


def optimizer_advice(name: str) -> str | None:
    """Return where a setting of the optimizer belongs, if the unknown flag or keyword `name` is one."""
    word = name.lstrip("-").replace("-", "_").lower()
    if (spelling := _OPTIMIZER_SETTINGS.get(word)) is None:
        return None
    usage = f"--optimizer {spelling}" if name.startswith("-") else f'optimizer="{spelling}"'
    return (
        f"It is a setting of the optimizer, as in {usage}. In training on text or pictures, that also "
        "turns off the default warm-up, the schedule and a new head's higher rate: --warmup, --schedule and "
        "--lr-scale set those."
    )
