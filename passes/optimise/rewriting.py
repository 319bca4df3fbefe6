"""Applies local rewrites to the nodes that the compiler added."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.graphs import is_op, redirect, remove
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import TrainingModel

# Builds another way to a node's result, or returns None.
Rewrite = Callable[[Builder, ir.Node], Expr | None]


def rewrite(training: TrainingModel, rule: Rewrite, *op_types: str) -> None:
    """Replace what `rule` has another way for. Nodes come in order, so it sees its earlier results."""
    context, pinned = training.context, set(training.kept)
    for graph in training.graphs:
        op = Builder(context)
        for node in list(graph):
            if not is_op(node, *op_types) or not context.is_generated(old := node.outputs[0]):
                continue
            with op.serving(node.name or node.op_type) as emitted:
                if (result := rule(op, node)) is None:
                    continue
                result = op.known_as(result, facts_of(old))
                placement.accompany(emitted, node)
                if old.is_graph_output() or old in pinned:
                    substitute(op, node, [result])
                else:
                    node.prepend(op.release())
                    redirect(old, result.value)
                    remove(node)
