"""What a pattern sees of a graph, and what it returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.shapes.facts import facts_of


@dataclass(frozen=True, slots=True)
class Match:
    captured: Mapping[str, Any]
    # The results of the matched nodes and of the copies between them. The pattern's own result is first.
    passed: tuple[ir.Value, ...]

    def __getitem__(self, name: str) -> Any:
        return self.captured[name]

    def get(self, name: str) -> Any:
        """Return what was captured, or None if the alternative that matched lacks it."""
        return self.captured.get(name)

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for value in dict.fromkeys(self.passed) if (node := value.producer()) is not None]

    def is_self_contained(self, *ignored: str) -> bool:
        """Return whether no other node, but for these operators, and no output reads a tensor inside."""
        inside = self.passed[1:]
        others = {node for value in inside for node in value.consumers()}.difference(self.nodes)
        return all(is_op(node, *ignored) for node in others) and not any(x.is_graph_output() for x in inside)

    def agreeing(self, name: str, found: object) -> Match | None:
        """Return this match with `found` captured, unless that is None or differs from an earlier one."""
        if found is None or self.captured.get(name, found) != found:
            return None
        return Match({**self.captured, name: found}, self.passed)


class Reader:
    """Shows a pattern the standard operators of one graph, and looks through the operators in `copies`."""

    def __init__(self, graph: ir.Graph | None, copies: tuple[str, ...] = ("Identity",)) -> None:
        self._graph, self._copies = graph, copies

    def producer(self, value: ir.Value) -> ir.Node | None:
        node = value.producer()
        return node if node is not None and node.graph is self._graph and not node.domain else None

    def original(self, value: ir.Value) -> ir.Value | None:
        """Return the tensor that `value` is a copy of, if it is one."""
        node = self.producer(value)
        return node.inputs[0] if node is not None and node.op_type in self._copies else None

    def path(self, value: ir.Value) -> list[ir.Value]:
        """Return `value`, what it is a copy of, and so on."""
        path = [value]
        while (original := self.original(path[-1])) is not None:
            path.append(original)
        return path

    def number(self, value: ir.Value) -> float | None:
        return facts_of(value).number

    def common(self, a: ir.Value, b: ir.Value) -> tuple[ir.Value, list[ir.Value]] | None:
        """Return the tensor that both are or are copies of, with the copies on the way to it."""
        ours, theirs = self.path(a), self.path(b)
        for steps, value in enumerate(ours):
            if value in theirs:
                return value, ours[:steps] + theirs[: theirs.index(value)]
        return None
