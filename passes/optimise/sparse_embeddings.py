"""Keeps an embedding's gradient as the rows that were used, all the way into the optimizer's state."""

from __future__ import annotations

from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import INT64, Builder, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import TrainingModel
from onnx_autodiff.passes.optimise.rewriting import rewrite
from onnx_autodiff.rules.tensor.index import scatter_slices

# Most of a shorter table is used in every batch.
_SHORTEST_TABLE = 4096


@dataclass(frozen=True)
class Rows:
    """A matrix that is zero but at `indices`. Of the rows that share an index, all but one are zero."""

    indices: Expr
    rows: Expr

    def added_to(self, dense: Expr) -> Expr:
        return scatter_slices(dense, self.indices, self.rows, 0)


def keep_rows_sparse(training: TrainingModel) -> TrainingModel:
    graph = training.model.graph
    gradients = {x: scatter for x in training.kept if (scatter := _scatter_of_rows(training, x)) is not None}
    if not gradients or training.options.replicated:  # Replicas use different rows.
        return training
    sparse: dict[ir.Value, Rows] = {}
    for gradient, scatter in gradients.items():
        op = Builder(training.context, prefix=f"{gradient.name}/rows")
        sparse[gradient] = _merged(op, scatter)
        scatter.prepend(op.release())

    def with_rows(op: Builder, node: ir.Node) -> Expr | None:
        result = _on_rows(op, node, sparse) if node.graph is graph else None
        if not isinstance(result, Rows):
            return result
        # Readers that cannot take rows get the dense matrix, which is otherwise pruned.
        dense = result.added_to(op.zeros_like(op.wrap(node.outputs[0])))
        sparse[dense.value] = result
        return dense

    rewrite(training, with_rows, "Add", "Mul", "ReduceSumSquare")
    parts = {x.name or "": [sparse[x].indices.value, sparse[x].rows.value] for x in gradients}
    names = {name: [x.name or "" for x in values] for name, values in parts.items()}
    kept = [
        *(x for x in training.kept if x not in gradients),
        *(x for values in parts.values() for x in values),
    ]
    return replace(training, manifest=replace(training.manifest, sparse=names), kept=kept)


def _scatter_of_rows(training: TrainingModel, gradient: ir.Value) -> ir.Node | None:
    """The node that makes the gradient of a long table, which only a Gather reads, out of its rows."""
    facts, node = facts_of(gradient), training.context.effects.origin(gradient).producer()
    length, *width = facts.static_shape or [0]
    if gradient.name not in training.manifest.applied.values() or facts.dtype != ir.DataType.FLOAT:
        return None
    return (
        node
        if length >= _SHORTEST_TABLE and len(width) == 1 and node and node.meta.get("whole rows")
        else None
    )


def _merged(op: Builder, scatter: ir.Node) -> Rows:
    """Sum the rows of each index into one of them, so that the matrix can be squared row by row."""
    _, spread, updates = operands(scatter)
    indices, rows = op.wrap(spread).take(0, axis=1).cast(INT64), op.wrap(updates)
    length = op.wrap(scatter.outputs[0]).shape[0]
    chosen = op.ScatterElements(op.full([length], 0, INT64), indices, op.arange(indices.shape[0]))
    return Rows(op.copy(indices), scatter_slices(op.zeros_like(rows), chosen.take(indices), rows, 0))


def _on_rows(op: Builder, node: ir.Node, sparse: dict[ir.Value, Rows]) -> Rows | Expr | None:
    inputs = operands(node)
    value = next((x for x in inputs if x in sparse), None)
    if value is None:
        return None
    found = Rows(op.wrap(sparse[value].indices.value), op.wrap(sparse[value].rows.value))
    if is_op(node, "ReduceSumSquare"):
        return found.rows.reduce("ReduceSumSquare") if facts_of(node.outputs[0]).shape == () else None
    other = op.wrap(inputs[1] if value is inputs[0] else inputs[0])
    if is_op(node, "Add"):
        return found.added_to(other) if other.same_shape(op.wrap(value)) else None
    if other.value is value:
        return replace(found, rows=found.rows**2)
    return replace(found, rows=found.rows * other) if other.facts.shape == () else None
