"""LogSoftmax and a GatherElements from it, the heart of cross-entropy, differentiated as one operator."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Grads, Rule
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.build.match import Match
from onnx_autodiff.compiler.build.pattern import Axis, Part, Pattern, Tensor, ops
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.rules.composites.formulas import formula_of
from onnx_autodiff.rules.tensor.index import scatter_elements


def _through_gathered(s: Site, g: Expr, x: Expr, indices: Expr, *, log_p: ir.Value, axis: int) -> Grads:
    """Three passes over the classes. The two rules by themselves take six."""
    spread = s.op.Exp(s.read(log_p)) * -(g if g.shape[axis] == 1 else g.sum(axis, keepdims=True))
    yield x, scatter_elements(spread, indices, g, axis)


def _covers_every_row(_: ir.Value, found: Match) -> bool:
    """Indices may be shorter than the data along the other axes."""
    rows, gathered = (facts_of(found[name]).without_axis(found["axis"]).shape for name in ("x", "indices"))
    return rows is not None and rows == gathered


@formula_of(Rule(_through_gathered, reduces=True), when=_covers_every_row)
def gathered_log_softmax(x: Tensor, indices: Tensor, log_p: Part, axis: Axis) -> Pattern:
    return ops.GatherElements(log_p(ops.LogSoftmax(x, axis=axis)), indices, axis=axis)
