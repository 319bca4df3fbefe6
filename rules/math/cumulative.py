"""Running sums and products."""

from __future__ import annotations

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.rules.common.products import Map, product_gradient


@vjp("CumSum")
def cumulative_sum(s: Site, g: Expr, x: Expr, axis: Expr, *, exclusive: int = 0, reverse: int = 0) -> Grads:
    yield x, s.op.CumSum(g, axis, exclusive=exclusive, reverse=1 - reverse)


@vjp("CumProd")
def cumulative_product(
    s: Site, g: Expr, x: Expr, axis: Expr, *, exclusive: int = 0, reverse: int = 0
) -> Grads:
    def running(op_type: str, direction: int) -> Map:
        return lambda t: s.op.emit(op_type, t, axis, exclusive=exclusive, reverse=direction).shaped_as(x)

    multiply, add = running("CumProd", reverse), running("CumSum", reverse)
    yield x, product_gradient(g, x, multiply=multiply, add=add, spread=running("CumSum", 1 - reverse))
