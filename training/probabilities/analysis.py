"""Finds out whether a tensor holds probabilities or their logarithms, and the way back to their logits.

This is abstract interpretation, backwards from the tensor: each rule says what an operator makes of
probabilities. None means that nothing shows any, and the tensor may hold logits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.graph.graphs import operator_name
from onnx_autodiff.compiler.shapes.facts import HALF_TYPES, facts_of
from onnx_autodiff.training.probabilities.forms import Probabilities, least_of, rounded, shared
from onnx_autodiff.training.probabilities.trace import Trace

# rule(analysis, the tensor, the node that computes it)
Rule = Callable[["Analysis", ir.Value, ir.Node], Probabilities | None]
RULES: dict[str, Rule] = {}
_DEPTH = 100


def rule(*operators: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


class Analysis:
    def __init__(self, context: Context, is_held: Callable[[ir.Value], bool]) -> None:
        """No formula skips a tensor that `is_held`: the gradient has to pass through it, or stop there."""
        self.context, self.trace, self._is_held = context, Trace(context), is_held
        # The calls that hide logits. Once they are inlined, the formulas can reach those.
        self.calls: list[ir.Node] = []
        self._known: dict[ir.Value, Probabilities | None] = {}
        self._depth = 0

    def read(self, value: ir.Value | None) -> Probabilities | None:
        if value is None or self._depth > _DEPTH:
            return None
        if value not in self._known:
            self._depth += 1
            self._known[value] = self._derived(value)
            self._depth -= 1
        return self._known[value]

    def plain(self, values: Sequence[ir.Value | None]) -> list[Probabilities]:
        """What each holds, if all are probabilities themselves, and otherwise nothing."""
        found = []
        for value in values:
            if (p := self.read(value)) is None or p.is_logarithm or p.is_partial:
                return []
            found.append(p)
        return found

    def _derived(self, value: ir.Value) -> Probabilities | None:
        with self.trace.recording() as passed:
            source = self.trace.source(value)
            if any(x.meta.get("probabilities") for x in passed):
                return rounded("a classifier", value, is_categorical=True)
            node = source.producer()
            if node is None or operator_name(node) not in RULES:
                return None
            if (found := RULES[operator_name(node)](self, source, node)) is None:
                return None
        # An epsilon or a factor says nothing about the precision of the probabilities.
        found = replace(found, least=max(found.least, least_of(*(x for x in passed if x.producer()))))
        producers = [node for x in passed if (node := x.producer()) is not None]
        calls = [node for node in producers if node.op_identifier() in self.context.model.functions]
        self.calls += calls
        is_supplied = any(operator_name(node) in self.context.supplied for node in producers)
        if calls or is_supplied or any(map(self._is_held, passed)):
            return None if found.is_partial else shared(found.read_from(value))
        dtype = facts_of(value).dtype
        wide = ir.DataType.FLOAT if dtype is None or dtype in HALF_TYPES else dtype
        return shared(found.mapped(lambda x: x.cast(wide)))


def as_probabilities(found: Probabilities | None) -> Probabilities | None:
    """`found` with a scale of 1, unless it is a multiple of a sigmoid, which is a way to bound logits."""
    if found is None or not 0 < found.scale < math.inf:
        return None
    return found.rescaled(1.0) if found.is_categorical or found.scale < 1.001 else None
