"""What all passes and rules share while one model is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.diagnostics import explaining_rule_failures
from onnx_autodiff.compiler.analysis.effects import Effects
from onnx_autodiff.compiler.analysis.placement import last_stages
from onnx_autodiff.compiler.autodiff.activity import Activity
from onnx_autodiff.compiler.autodiff.registry import DECOMPOSITIONS, RULES, Rule, call
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.build.workspace import Workspace
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph.graphs import all_nodes, operator_name
from onnx_autodiff.compiler.graph.ports import Body, bodies
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.quirks import Quirks
from onnx_autodiff.compiler.shapes import sizes
from onnx_autodiff.compiler.shapes.facts import Facts
from onnx_autodiff.compiler.shapes.inference import Inference, attribute_values

CALL = "(call)"
_OWN_RULE = "own rule"


class Context(Workspace):
    """A `Workspace` with the rules, the user's overrides and the cached analyses."""

    def __init__(self, model: ir.Model, options: Options, quirks: Quirks | None = None) -> None:
        super().__init__(model, options, quirks or Quirks(), Inference(model, self._facts_by_decomposition))
        self.supplied: dict[str, Rule] = {}
        # The tensors that depart from the stitching strategy: True to save one, False to recompute it.
        self.overrides: dict[str, bool] = {}
        # Backward functions, by what they differentiate.
        self.grown: dict[Hashable, Any] = {}
        self._decomposed: dict[Hashable, list[Facts]] = {}
        self.last_stages = last_stages(model)
        self.forget_analyses()

    def forget_analyses(self) -> None:
        """Drop the cached analyses. Call this after changing what a graph computes."""
        self.activity = Activity(self.transparent_bodies)
        self.effects = Effects(self.model.functions)

    def supply(self, node: ir.Node, rule: Rule) -> None:
        """Give one node that a pass has built a rule of its own."""
        node.meta[_OWN_RULE] = f"({node.name})"
        self.supplied[node.meta[_OWN_RULE]] = rule

    def source_name(self, node: ir.Node) -> str:
        """Return the name of a node's operator, or the name that its function has in the source model."""
        if _OWN_RULE in node.meta:
            return str(node.meta[_OWN_RULE])
        function = self.model.functions.get(node.op_identifier())
        name: str = (
            operator_name(node)
            if function is None
            else function.graph.meta.get("source", operator_name(node))
        )
        return name

    def is_sealed(self, node: ir.Node) -> bool:
        """Return whether a node calls a function that must not be differentiated through."""
        function = self.model.functions.get(node.op_identifier())
        return (
            function is not None and function.metadata_props.get("autodiff.recursive", "").lower() == "false"
        )

    def transparent_bodies(self, node: ir.Node) -> list[Body]:
        """Return the graphs of `node` that are differentiated in its place."""
        run = bodies(node, self.model.functions)
        return [] if run and (self.source_name(node) in self.supplied or self.is_sealed(node)) else run

    def rule_for(self, node: ir.Node) -> Rule | None:
        """Return the user's gradient, or else the model's function, or else a built-in rule."""
        if supplied := self.supplied.get(self.source_name(node)):
            return supplied
        if node.op_identifier() in self.model.functions:
            return None if self.is_sealed(node) else RULES[CALL]
        return RULES.get(operator_name(node))

    @functools.cached_property
    def has_singularity(self) -> bool:
        """Whether an infinite gradient can arise anywhere, and so cross into or out of a subgraph."""
        rules = ((node, RULES.get(operator_name(node))) for node in all_nodes(self.model))
        return any(rule is not None and rule.singular(node) for node, rule in rules)

    def decompose(
        self, op: Builder, node: ir.Node, inputs: Sequence[Expr | None]
    ) -> list[Expr | None] | None:
        """Build the outputs of `node` from simpler operators, if it has a decomposition that applies."""
        function = DECOMPOSITIONS.get(operator_name(node))
        return None if function is None else _expand(function, op, node, inputs)

    def _facts_by_decomposition(self, node: ir.Node, inputs: Sequence[Facts | None]) -> list[Facts] | None:
        rule = RULES.get(operator_name(node))
        function = DECOMPOSITIONS.get(operator_name(node)) or (rule.surrogate if rule else None)
        if function is None:
            return None
        key = (
            operator_name(node),
            len(node.outputs),
            *map(_comparable, (*node.attributes.values(), *inputs)),
        )
        if key in self._decomposed:
            return self._decomposed[key]
        op, moment = Builder(self), sizes.now()
        try:
            outputs = _expand(
                function, op, node, [None if x is None else op.placeholder("trial", x) for x in inputs]
            )
        except Unsupported:
            return None
        found = None if outputs is None else [Facts() if x is None else x.facts for x in outputs]
        # The layers of a model are alike. But a size that only a run can tell is each node's own.
        if found is not None and all(x.shape is None or x.shape_fixed_before(moment) for x in found):
            self._decomposed[key] = found
        return found


def _comparable(item: ir.Attr | Facts | None) -> Hashable:
    if isinstance(item, ir.Attr):
        return item.name, item.value if isinstance(item.value, int | float | str | tuple) else item
    if item is None or item.containers:
        return item
    return item.dtype, item.shape, item.quantized, None if item.data is None else tuple(item.data.flat)


def _expand(
    function: Callable[..., Any], op: Builder, node: ir.Node, inputs: Sequence[Expr | None]
) -> list[Expr | None] | None:
    with explaining_rule_failures(node, op.context.model.opset_imports):
        outputs = call(function, [op, node, *inputs], attribute_values(node))
    return outputs if outputs is None else [outputs] if isinstance(outputs, Expr) else list(outputs)
