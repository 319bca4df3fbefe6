"""LogSoftmax and a GatherElements from it, the heart of cross-entropy, differentiated as one operator."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Composite, Grads, Rule, composite
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.rules.composites.layers import Trace
from onnx_autodiff.rules.tensor.index import scatter_elements


def _picked(s: Site, g: Expr, x: Expr, indices: Expr, *, log_p: ir.Value, axis: int) -> Grads:
    """Three passes over the classes. The two rules by themselves take six."""
    spread = s.op.Exp(s.read(log_p)) * -(g if g.shape[axis] == 1 else g.sum(axis, keepdims=True))
    yield x, scatter_elements(spread, indices, g, axis)


@composite("GatherElements")
def picked_log_probabilities(node: ir.Node) -> Composite | None:
    trace = Trace(node)
    log_p, indices = node.inputs
    x = trace.input(log_p, "LogSoftmax")
    if x is None or indices is None or not (rank := facts_of(x).rank):
        return None
    axis = node.attributes.get_int("axis", 0) % rank
    # Indices may be shorter than the data along the other axes.
    rows, picked_rows = (facts_of(value).without_axis(axis).shape for value in (x, indices))
    if trace.nodes[-1].attributes.get_int("axis", -1) % rank != axis or rows != picked_rows:
        return None
    return Composite(Rule(_picked, reduces=True), [x, indices], trace.nodes, {"log_p": log_p, "axis": axis})
