"""Replaces a node by what a builder has emitted."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph.graphs import release_outputs, remove


def substitute(op: Builder, node: ir.Node, results: Sequence[Expr | None]) -> None:
    """Replace `node` by what `op` has built. Its outputs stay the same values, now copies of `results`."""
    padded = [*results, *[None] * len(node.outputs)]
    for value, result in zip(node.outputs, padded, strict=False):
        if result is None and (value.uses() or value.is_graph_output()):
            raise Unsupported(f"its output '{value.name}' cannot be computed from standard operators")
    for value, result in zip(release_outputs(node), padded, strict=False):
        if result is not None and value.name:
            op.append(ir.Node("", "Identity", [result.value], outputs=[value]), [result.facts])
    node.prepend(op.release())
    remove(node)
