"""Every operator, and how it is differentiated."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

import onnx_autodiff.rules  # noqa: F401  (importing registers them)
from onnx_autodiff.compiler import limits
from onnx_autodiff.compiler.autodiff.context import CALL
from onnx_autodiff.compiler.autodiff.registry import DECOMPOSITIONS, RULES
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import did_you_mean, near_names
from onnx_autodiff.compiler.shapes.onnx_inference import schema_of

_FLOAT = re.compile(r"float|double")


@dataclass(frozen=True)
class Entry:
    name: str
    method: str
    reason: str | None = None


def catalogue(patterns: Sequence[str] = ()) -> list[Entry]:
    """Return the standard operators and then those of other domains, or only the ones that match a glob."""
    standard = {schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain}
    names = sorted({*standard, *RULES, *DECOMPOSITIONS} - {CALL}, key=lambda name: ("::" in name, name))
    chosen = {name for pattern in patterns or ["*"] for name in _matching(names, pattern)}
    return [_entry(name) for name in names if name in chosen]


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    """Return the names that match `pattern`, in any letter case, with or without the domain."""
    found = [
        name
        for name in names
        if any(fnmatch.fnmatchcase(x.lower(), pattern.lower()) for x in (name, name.rpartition("::")[2]))
    ]
    if not found:
        advice = did_you_mean(near_names(pattern, names, most=3), "Without a pattern, all are listed.")
        raise AutodiffError(f"No known operator matches '{pattern}'. {advice}")
    return found


def _entry(name: str) -> Entry:
    if rule := RULES.get(name):
        return Entry(name, "no derivative" if rule.reason else "rule", rule.reason)
    if name in DECOMPOSITIONS:
        return Entry(name, "decomposition")
    schema: Any = schema_of("", name, limits.MAX_OPSET)
    if schema is None:
        return Entry(name, "too new", f"onnxruntime loads no opset beyond {limits.MAX_OPSET}")
    captures = any(x.type == onnx.defs.OpSchema.AttrType.GRAPH for x in schema.attributes.values())
    if not ((captures or _any_float(schema.inputs)) and _any_float(schema.outputs)):
        return Entry(name, "no float input or output")
    if schema.deprecated:
        return Entry(name, "decomposition", "it is deprecated, and replaced when the opset is raised")
    has_body = schema.has_function or schema.has_context_dependent_function
    return Entry(name, "function body" if has_body else "no rule")


def _any_float(ports: Sequence[Any]) -> bool:
    return any(_FLOAT.search(kind) for port in ports for kind in port.types)
