"""Effect and alias analysis: random operators, side effects, and values that are copies of others."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op, subgraphs
from onnx_autodiff.compiler.graph.ports import Functions, bodies
from onnx_autodiff.compiler.shapes.facts import facts_of

SIDE_EFFECT = "autodiff.side_effect"
MODIFIES = "autodiff.modifies"
# On a value that is no alias of its operand, because the two have different derivatives.
STOPPED = "stopped"

# Each random operator, with the position of the input that switches it on, if it has one.
RANDOM_OPERATORS: dict[str, int | None] = {
    **dict.fromkeys(["RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"]),
    **dict.fromkeys(["Bernoulli", "Multinomial", "Sampling"]),
    "Dropout": 2,
    "BitmaskDropout": 2,
    "BiasDropout": 4,
    "BitmaskBiasDropout": 4,
}


@dataclass(frozen=True)
class Effect:
    random: bool = False
    side_effect: bool = False

    def __or__(self, other: Effect) -> Effect:
        return Effect(self.random or other.random, self.side_effect or other.side_effect)

    def __bool__(self) -> bool:
        return self.random or self.side_effect


class Effects:
    """The effects and aliases of one model's graphs, each worked out once."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._graphs: dict[ir.Graph, Effect] = {}
        self._origins: dict[ir.Value, ir.Value] = {}

    def of_graph(self, graph: ir.Graph) -> Effect:
        if graph not in self._graphs:
            effect = Effect()
            for node in graph:
                effect |= self.of_node(node)
            self._graphs[graph] = effect
        return self._graphs[graph]

    def is_marked(self, node: ir.Node) -> bool:
        """Return whether the node itself, or the function that it calls, is said to have a side effect."""
        function = self._functions.get(node.op_identifier())
        marks = [node.metadata_props, *([function.metadata_props] if function is not None else [])]
        return any(mark.get(SIDE_EFFECT, "").lower() == "true" for mark in marks)

    def of_node(self, node: ir.Node) -> Effect:
        function = self._functions.get(node.op_identifier())
        effect = Effect(_is_random(node), self.is_marked(node))
        for graph in subgraphs(node) if function is None else [function.graph]:
            effect |= self.of_graph(graph)
        return effect

    def origin(self, value: ir.Value) -> ir.Value:
        """Return the first value that `value` is an alias of, through Identity nodes and calls."""
        chain = []
        while value not in self._origins and (earlier := self._passed_on(value)) is not None:
            chain.append(value)
            value = earlier
        origin = self._origins.get(value, value)
        self._origins.update(dict.fromkeys([*chain, value], origin))
        return origin

    def _passed_on(self, value: ir.Value) -> ir.Value | None:
        node = value.producer()
        if node is None or SIDE_EFFECT in node.metadata_props or STOPPED in value.meta:
            return None
        if is_op(node, "Identity"):
            return node.inputs[0]
        options: set[ir.Value | None] = set()
        for body in bodies(node, self._functions):
            unchanged = {s.final: s.initial for s in body.carried if self.origin(s.next) is s.current}
            if is_op(node, "Loop", "Scan"):
                return unchanged.get(value)
            inner = self.origin(next(link.inner for link in body.outputs if link.outer is value))
            arguments = {link.inner: link.outer for link in body.inputs}
            options.add(arguments.get(inner) if inner.graph is body.graph else inner)
        return options.pop() if len(options) == 1 else None


def _is_random(node: ir.Node) -> bool:
    if node.op_type not in RANDOM_OPERATORS:
        return False
    position = RANDOM_OPERATORS[node.op_type]
    if position is None:
        return True
    switch = node.inputs[position] if position < len(node.inputs) else None
    setting = None if switch is None else facts_of(switch).constant
    return switch is not None and (setting is None or bool(setting.any()))
