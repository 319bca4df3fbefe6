"""Operators that build a tensor from a few numbers."""

from __future__ import annotations

from onnx_autodiff.compiler.autodiff.registry import Grads, no_derivative, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr, widened
from onnx_autodiff.rules.tensor.index import count_of

no_derivative("BitCast", reason="it reinterprets bits")


@vjp("OneHot", ignores={0, 1})
def one_hot(s: Site, g: Expr, indices: Expr, depth: Expr, values: Expr, *, axis: int = -1) -> Grads:
    hot = s.op.OneHot(indices, depth, s.op.constant([0, 1], values.dtype), axis=axis) > 0
    yield values, s.op.concat([s.mask(g, mask).sum().unsqueeze(0) for mask in (~hot, hot)])


@vjp("Range", ignores={1})
def arange(s: Site, g: Expr, start: Expr, limit: Expr, delta: Expr, *, stash_type: int = 1) -> Grads:
    yield start, g.sum().reshape_as(start)
    wide = widened(g)
    yield delta, (wide * s.op.arange(count_of(g)).cast(wide.dtype)).sum().cast(g.dtype).reshape_as(delta)


@vjp("EyeLike", ignores={0})
def eye_like(s: Site, g: Expr, x: Expr, *, dtype: int | None = None, k: int = 0) -> Grads:
    yield from ()
