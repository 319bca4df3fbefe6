"""Finds the tensors that a name on the command line stands for."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import carries_gradient
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import did_you_mean, near_names


class NoMatch(AutodiffError):
    """A name on the command line stands for no tensor."""


class Matcher:
    def __init__(self, values: Iterable[ir.Value], aliases: Mapping[str, str]) -> None:
        self._values = {value.name or "": value for value in values}
        self._aliases = {name: alias for name, alias in aliases.items() if name in self._values}
        self._exact = {alias: self._values[name] for name, alias in self._aliases.items()} | self._values

    def is_exact(self, pattern: str) -> bool:
        return pattern in self._exact

    def match(self, flag: str, pattern: str, preferred: Collection[ir.Value] = ()) -> list[ir.Value]:
        """Return the tensor of that name, else a glob's matches: those in `preferred`, if there are any."""
        if pattern in self._exact:
            return [self._exact[pattern]]
        found = [
            value
            for name, value in self._values.items()
            if fnmatch.fnmatchcase(name, pattern)
            or fnmatch.fnmatchcase(self._aliases.get(name, name), pattern)
        ]
        if not found:
            near = near_names(pattern, self._exact, most=3, cutoff=0.5)
            near = near or [name for name in self._exact if pattern.strip("*").lower() in name.lower()][:3]
            advice = did_you_mean(near, "`autodiff inspect` lists them.")
            raise NoMatch(f"{flag} '{pattern}' matches no tensor. {advice}")
        return [x for x in found if x in preferred] or list(filter(carries_gradient, found)) or found

    def match_all(
        self, flag: str, patterns: Iterable[str], preferred: Collection[ir.Value] = ()
    ) -> list[ir.Value]:
        return list(dict.fromkeys(x for pattern in patterns for x in self.match(flag, pattern, preferred)))
