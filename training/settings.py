"""Reads `NAME[,key=value...]` against the keywords of a Python function."""

from __future__ import annotations

import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.messages import did_you_mean, near_names

_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def defaults_of(*functions: Callable[..., Any]) -> dict[str, Any]:
    """Return the keyword-only parameters of `functions`, with their defaults."""
    parameters = (x for function in functions for x in inspect.signature(function).parameters.values())
    return {x.name: x.default for x in parameters if x.kind == x.KEYWORD_ONLY}


def split_name(flag: str, text: str, names: Iterable[str]) -> tuple[str, str]:
    """Return the name in front, which must be one of `names`, and the settings after it."""
    name, _, settings = text.partition(",")
    name = name.strip().lower().replace("_", "-")
    if name not in (known := list(names)):
        raise UsageError(f"{flag} has no '{name}'. {_advice(name, known)}")
    return name, settings


def split_path(text: str) -> tuple[str, str] | None:
    """Return the path and the settings of `FILE[,key=value...]`, or None if a name stands in front."""
    path, *settings = re.split(r",(?=\s*\w+\s*=)", text, maxsplit=1)
    return (path, "".join(settings)) if "." in path or os.sep in path else None


def parse_settings(flag: str, text: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `defaults`, updated from `key=value,...`. A value takes its default's type, or stays text."""
    settings = dict(defaults)
    for entry in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in entry.partition("="))
        if key not in defaults:
            raise UsageError(f"{flag} has no key '{key}'. {_advice(key, list(defaults))}")
        if not equals and not isinstance(defaults[key], bool):
            raise UsageError(f"{flag} needs a value for '{key}', as in {key}=VALUE.")
        settings[key] = _converted(f"{flag} {key}", value if equals else "true", defaults[key])
    return settings


def _converted(what: str, text: str, default: Any) -> Any:
    if isinstance(default, bool):
        if text.lower() not in _TRUTHS:
            raise UsageError(f"{what} is true or false, not '{text}'.")
        return _TRUTHS[text.lower()]
    if not isinstance(default, int | float):
        return text
    try:
        number = type(default)(text)
    except ValueError:
        number = math.nan
    if not abs(number) < 2**62:
        raise UsageError(f"{what} is {'a whole' if isinstance(default, int) else 'a'} number, not '{text}'.")
    return number


def _advice(word: str, known: list[str]) -> str:
    return f"{did_you_mean(near_names(word, known))} It takes {', '.join(known)}.".lstrip()
