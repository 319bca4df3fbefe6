"""Registers a formula as a composite. Its forward nodes stay, and the gradient skips over them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import RULES, Composite, Rule, composite
from onnx_autodiff.compiler.build.match import Match, Reader
from onnx_autodiff.compiler.build.pattern import Pattern, Tensor, Test, formula, parameters
from onnx_autodiff.compiler.shapes.facts import facts_of

Formula = Callable[..., Pattern]


def formula_of(
    rule: str | Rule,
    *,
    when: Test | None = None,
    reader: Callable[[ir.Graph | None], Reader] = Reader,
    **keywords: Any,
) -> Callable[[Formula], Formula]:
    """Differentiate what matches the formula by `rule`, or by the rule of the operator of that name.

    The formula's `Tensor` parameters are the rule's inputs, and its other parameters join `keywords`.
    """

    def register(function: Formula) -> Formula:
        pattern = formula(function).where(when) if when else formula(function)
        inputs = [capture.name for capture in parameters(function) if isinstance(capture, Tensor)]

        @composite(*pattern.ends or ())
        @functools.wraps(function)
        def matcher(node: ir.Node) -> Composite | None:
            if (found := pattern.match(node.outputs[0], reader(node.graph))) is None:
                return None
            settings = {name: value for name, value in found.captured.items() if name not in inputs}
            chosen = RULES[rule] if isinstance(rule, str) else rule
            return Composite(chosen, list(map(found.get, inputs)), found.nodes, keywords | settings)

        return function

    return register


def keeps_shape(y: ir.Value, found: Match) -> bool:
    """Return whether `y` provably has the shape of the captured `x`, which no other operand broadcasts."""
    return facts_of(y).shape is not None and facts_of(y).shape == facts_of(found["x"]).shape
