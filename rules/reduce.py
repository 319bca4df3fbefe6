"""Reductions."""

from __future__ import annotations

from onnx_autodiff.compiler.expr import Expr
from onnx_autodiff.compiler.registry import Grads, vjp
from onnx_autodiff.compiler.site import Site


@vjp("ReduceSum")
def reduce_sum(
    s: Site, g: Expr, x: Expr, axes: Expr | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Grads:
    yield x, (g if keepdims or axes is None else s.op.Unsqueeze(g, axes)).expand_as(x)
