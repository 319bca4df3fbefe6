"""Reads from the last operators of a loss that is not built in whether it is a sum or a mean, and of what."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import FLOAT, INT64, Builder, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.graph.op_sets import IN_ORDER
from onnx_autodiff.compiler.shapes.axes import nominal
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, Symbol

_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1")
_OF_LABELS = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
# What may keep a count from 0, with the largest number that leaves any other count as it is.
_GUARDS = {"Max": 1.0, "Clip": 1.0, "Add": 1e-6}


@dataclass(frozen=True)
class Reductions:
    op: Builder
    batch: Size
    # The values that depend on the data, and those that depend on a trained weight.
    differing: Collection[ir.Value]
    trained: Collection[ir.Value]

    def is_sum(self, scalar: ir.Value) -> bool:
        """Return whether its value for a batch is the sum of its values for the parts of the batch."""
        node = self._last_step(scalar).producer()
        if node is not None and is_op(node, *_OF_LABELS):
            return node.attributes.get_string("reduction", "mean") == "sum"
        return node is not None and is_op(node, *_SUMS) and self._spans_batch(operands(node)[0])

    def count(self, scalar: ir.Value) -> Expr | None:
        """Return what a mean divides by, if that is recognised."""
        node = self._last_step(scalar).producer()
        if node is None or not node.inputs:
            return None
        first, *others = operands(node)
        if is_op(node, "ReduceMean") and self._spans_batch(first):
            return self.op.Size(self.op.wrap(first))
        if is_op(node, *_OF_LABELS):
            return _counted_labels(node, *map(self.op.wrap, others))
        if is_op(node, "Div") and self.is_sum(first) and others[0] not in self.trained:
            count = self._unguarded(others[0])
            entries = facts_of(self._last_step(count)).entries or ()
            if self.is_sum(count) or [*map(nominal, entries)] == [nominal(self.batch)]:
                return self.op.wrap(count)
        return None

    def _spans_batch(self, value: ir.Value) -> bool:
        """Return whether `value` has the batch axis.

        If not, it is reduced already, or a penalty that every replica has.
        """
        shape, batch = tuple(map(nominal, facts_of(value).shape or ())), nominal(self.batch)
        if not isinstance(batch, Symbol):
            return shape[:1] == (batch,)
        atoms = {atom for size in shape if isinstance(size, Symbol) for term in size.terms for atom in term}
        return all(atoms.issuperset(term) for term in batch.terms)

    def _last_step(self, value: ir.Value) -> ir.Value:
        """Return the value behind the nodes that only pass a scalar on, or multiply it by a shared number."""
        while (node := value.producer()) is not None:
            varying = [x for x in operands(node) if x in self.differing]
            is_first = bool(varying) and varying[0] is operands(node)[0]
            scales = len(varying) == 1 and (is_op(node, "Mul") or (is_op(node, "Div") and is_first))
            if not (scales or (is_first and _passes_on(node))):
                break
            value = varying[0]
        return value

    def _unguarded(self, count: ir.Value) -> ir.Value:
        node = self._last_step(count).producer()
        if node is None or not is_op(node, *_GUARDS) or len(operands(node)) != 2:
            return count
        inner, guard = sorted(operands(node), key=lambda x: x not in self.differing)
        number = facts_of(guard).number
        is_guard = guard in node.inputs[:2] and number is not None and 0 <= number <= _GUARDS[node.op_type]
        return inner if is_guard else count


def _passes_on(node: ir.Node) -> bool:
    of_scalar = facts_of(operands(node)[0]).shape == ()
    return is_op(node, *IN_ORDER, "Neg") or (of_scalar and is_op(node, "ReduceMean", "ReduceSum"))


def _counted_labels(node: ir.Node, labels: Expr, weights: Expr | None = None) -> Expr:
    ignored = node.attributes.get_int("ignore_index")
    counts = labels.equals(labels) if ignored is None else ~labels.equals(ignored)
    label_weights = counts.cast(FLOAT)
    if weights is not None:
        label_weights *= weights.take(labels.cast(INT64) * counts.cast(INT64)).cast(FLOAT)
    return label_weights.sum()
