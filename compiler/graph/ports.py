"""Ports: which inputs and outputs of a call, If, Loop or Scan meet which of the graphs that it runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import describe, is_op

Functions: TypeAlias = Mapping[ir.OperatorIdentifier, ir.Function]

# In the `meta` of a Scan whose iterations are independent.
MAP = "map"


class Link(NamedTuple):
    """One tensor, as the node and as the graph know it. An omitted port is None."""

    outer: ir.Value | None
    inner: ir.Value


class Carried(NamedTuple):
    """A value that a loop hands from one iteration to the next."""

    initial: ir.Value
    current: ir.Value
    next: ir.Value
    final: ir.Value | None


@dataclass(frozen=True)
class Body:
    """A function's graph, a branch or a loop's body, wired to the node that runs it."""

    graph: ir.Graph
    # A call's arguments, or the tensors that a Scan takes slices of.
    inputs: Sequence[Link] = ()
    # A call's or a branch's results, or the values that a loop stacks.
    outputs: Sequence[Link] = ()
    carried: Sequence[Carried] = ()

    @property
    def entries(self) -> list[Link]:
        return [*(Link(state.initial, state.current) for state in self.carried), *self.inputs]

    @property
    def exits(self) -> list[Link]:
        return [*(Link(state.final, state.next) for state in self.carried), *self.outputs]


def bodies(node: ir.Node, functions: Functions) -> list[Body]:
    """Return the graphs that `node` runs: none for most operators, and the then-branch before the else."""
    if (function := functions.get(node.op_identifier())) is not None:
        return [_call(node, function.graph)]
    if is_op(node, "If"):
        return [_branch(node, node.attributes[name].as_graph()) for name in ("then_branch", "else_branch")]
    return [loop_body(node)] if is_op(node, "Loop", "Scan") else []


def _call(node: ir.Node, graph: ir.Graph) -> Body:
    _require(node, graph, "inputs", len(node.inputs), at_least=True)
    _require(node, graph, "outputs", len(node.outputs), at_least=True)
    return Body(graph, _links(node.inputs, graph.inputs), _links(node.outputs, graph.outputs))


def _branch(node: ir.Node, graph: ir.Graph) -> Body:
    _require(node, graph, "inputs", 0)
    _require(node, graph, "outputs", len(node.outputs))
    return Body(graph, outputs=_links(node.outputs, graph.outputs))


def loop_body(node: ir.Node) -> Body:
    graph = node.attributes["body"].as_graph()
    # A Loop and its body start with a counter and a condition, and the body returns the condition first.
    skip_inputs, skip_outputs = (2, 1) if node.op_type == "Loop" else (0, 0)
    given = node.inputs[skip_inputs:]
    count = len(given) - node.attributes.get_int("num_scan_inputs", 0)
    _require(node, graph, "inputs", skip_inputs + len(given))
    _require(node, graph, "outputs", skip_outputs + max(count, len(node.outputs)))
    inputs = _links(given, graph.inputs[skip_inputs:])
    outputs = _links(node.outputs, graph.outputs[skip_outputs:])
    carried = []
    for (initial, current), (final, following) in zip(inputs[:count], outputs, strict=False):
        if initial is None:
            raise AutodiffError(f"{describe(node)} has no initial value for '{current.name}'.")
        carried.append(Carried(initial, current, following, final))
    return Body(graph, inputs[count:], outputs[count:], carried)


def scan_layout(node: ir.Node, side: str, count: int) -> list[tuple[int, int]]:
    """Return the axis and direction of each scanned "input" or "output". A Loop stacks forwards on axis 0."""
    axes, directions = (node.attributes.get_ints(f"scan_{side}_{what}") for what in ("axes", "directions"))
    for what, given in ("axes", axes), ("directions", directions):
        if given is not None and len(given) != count:
            raise AutodiffError(f"{describe(node)} has {len(given)} scan_{side}_{what} for {count} tensors.")
    return list(zip(axes or [0] * count, directions or [0] * count, strict=True))


def _links(outer: Sequence[ir.Value | None], inner: Sequence[ir.Value]) -> list[Link]:
    padded = [*outer, *[None] * (len(inner) - len(outer))]
    return [Link(a if a is not None and a.name else None, b) for a, b in zip(padded, inner, strict=True)]


def _require(node: ir.Node, graph: ir.Graph, side: str, count: int, at_least: bool = False) -> None:
    actual = len(getattr(graph, side))
    if actual < count or (actual > count and not at_least):
        raise AutodiffError(
            f"{describe(node)} needs its graph '{graph.name}' to have {count} {side}, but it has {actual}. "
            "The model is malformed; export it again."
        )
