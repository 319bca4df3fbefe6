"""Steps backwards through a graph and its functions, and remembers the tensors that it passes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.cloning import Cloner
from onnx_autodiff.compiler.build.match import Match, Reader
from onnx_autodiff.compiler.build.pattern import Pattern
from onnx_autodiff.compiler.graph.graphs import is_op, operands, operator_name, remove_all
from onnx_autodiff.compiler.shapes.facts import Array, facts_of, input_facts, record
from onnx_autodiff.compiler.shapes.inference import attribute_values

_COMPARED_DEPTH = 4


class Trace(Reader):
    """It reads a function from a copy that is wired to the call's arguments. `close` drops the copies."""

    def __init__(self, context: Context) -> None:
        super().__init__(graph=None)
        self._context = context
        self._clones: list[ir.Node] = []
        self._results: dict[ir.Node, list[ir.Value | None]] = {}
        self._passed: list[ir.Value] = []

    def close(self) -> None:
        remove_all(None, self._clones)

    @contextmanager
    def recording(self) -> Iterator[list[ir.Value]]:
        """Collects the tensors that a formula would skip, if it rested on what is read meanwhile."""
        outer, self._passed = self._passed, []
        try:
            yield self._passed
        finally:
            self._passed = outer

    def match(self, pattern: Pattern, value: ir.Value | None) -> Match | None:
        """Return how `value` is `pattern`. Nothing is recorded if it is not."""
        with self.recording() as read:
            found = None if value is None else pattern.match(value, self)
        if found is not None:
            self._passed += [*found.passed, *read]
        return found

    def source(self, value: ir.Value) -> ir.Value:
        """The tensor that `value` is a copy of, perhaps in another float type."""
        self._passed += (path := self.path(value))
        return path[-1]

    def node(self, value: ir.Value | None, *operators: str) -> ir.Node | None:
        """The node that computes `value`, if it is one of `operators`."""
        node = None if value is None else self.path(value)[-1].producer()
        if value is None or node is None or operator_name(node) not in operators:
            return None
        self.source(value)
        return node

    def operand(self, value: ir.Value | None, *operators: str) -> ir.Value | None:
        """The first input of that node."""
        node = self.node(value, *operators)
        return None if node is None else node.inputs[0]

    def pairs(self, value: ir.Value | None, operator: str) -> list[tuple[ir.Value, ...]]:
        """The two inputs of a commutative node, in both orders."""
        node = self.node(value, operator)
        if node is None or None in node.inputs[:2] or len(operands(node)) != 2:
            return []
        return list(itertools.permutations(operands(node)))

    def constant(self, value: ir.Value | None) -> Array | None:
        """The fixed entries of `value`, before any broadcast."""
        if value is None:
            return None
        if (filled := self.node(value, "ConstantOfShape")) is not None:
            tensor = filled.attributes.get_tensor("value")
            return np.zeros(1) if tensor is None else tensor.numpy()
        path = self.path(self.operand(value, "Expand") or value)
        found = next((x for x in (facts_of(step).constant for step in path) if x is not None), None)
        if found is not None:  # It may be computed from a weight that is about to be trained.
            self._passed += _float_ancestors(path)
        return found

    def number(self, value: ir.Value | None) -> float | None:
        constant = self.constant(value)
        return float(constant.item()) if constant is not None and constant.size == 1 else None

    def same(self, a: ir.Value | None, b: ir.Value | None, depth: int = _COMPARED_DEPTH) -> bool:
        """Whether two tensors are provably equal. Exporters often compute one twice."""
        if a is b or a is None or b is None:
            return a is b
        if (ours := self.constant(a)) is not None and (theirs := self.constant(b)) is not None:
            return np.array_equal(ours, theirs)
        a, b = self.source(a), self.source(b)
        first, second = a.producer(), b.producer()
        if a is b or first is None or second is None or not depth:
            return a is b
        return (
            (first.op_identifier(), a.index()) == (second.op_identifier(), b.index())
            and not self._context.effects.of_node(first).random
            and attribute_values(first) == attribute_values(second)
            and len(first.inputs) == len(second.inputs)
            and all(self.same(x, y, depth - 1) for x, y in zip(first.inputs, second.inputs, strict=True))
        )

    def common(self, a: ir.Value, b: ir.Value) -> tuple[ir.Value, list[ir.Value]] | None:
        return (a, []) if self.same(a, b) else None

    def producer(self, value: ir.Value) -> ir.Node | None:
        node = value.producer()
        return None if node is None or node.domain else node

    def original(self, value: ir.Value) -> ir.Value | None:
        if (node := value.producer()) is None:
            return None
        if node.op_identifier() in self._context.model.functions:
            return self._inside(node)[value.index() or 0]
        if is_op(node, "Identity") or (
            is_op(node, "Cast", "CastLike") and _is_float(value, operands(node)[0])
        ):
            return node.inputs[0]
        return None

    def _inside(self, call: ir.Node) -> list[ir.Value | None]:
        if call not in self._results:
            function = self._context.model.functions[call.op_identifier()]
            arguments = dict(itertools.zip_longest(function.inputs, call.inputs))
            cloner = Cloner(outer=lambda value: arguments.get(value, value))
            for node in map(cloner.node, function):
                self._clones.append(node)
                inferred = self._context.inference.node(node, input_facts(node))
                for output, facts in zip(node.outputs, inferred, strict=True):
                    record(output, facts)
            self._results[call] = [cloner.read(output) for output in function.outputs]
        return self._results[call]


def _is_float(*values: ir.Value) -> bool:
    return all((dtype := facts_of(x).dtype) is not None and dtype.is_floating_point() for x in values)


def _float_ancestors(values: list[ir.Value]) -> list[ir.Value]:
    found = list(values)
    for value in found:
        if (node := value.producer()) is not None:
            read = operands(node)[: 1 if is_op(node, "CastLike") else None]
            found += [x for x in read if _is_float(x) and x not in found]
    return found
