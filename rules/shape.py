"""Operators that rearrange a tensor without changing its entries."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_autodiff.compiler.expr import Expr
from onnx_autodiff.compiler.registry import Grads, vjp
from onnx_autodiff.compiler.site import Site


@vjp("Reshape", "Flatten")
def reshape(
    s: Site, g: Expr, x: Expr, shape: Expr | None = None, *, allowzero: int = 0, axis: int = 1
) -> Grads:
    yield x, g.reshape_as(x)


@vjp("Squeeze")
def squeeze(s: Site, g: Expr, x: Expr, axes: Expr | None = None) -> Grads:
    yield x, g.unsqueeze(axes.ints) if axes is not None and axes.ints else g.reshape_as(x)


@vjp("Unsqueeze")
def unsqueeze(s: Site, g: Expr, x: Expr, axes: Expr) -> Grads:
    yield x, g.squeeze(axes.ints) if axes.ints else g.reshape_as(x)


@vjp("Transpose")
def transpose(s: Site, g: Expr, x: Expr, *, perm: Sequence[int] | None = None) -> Grads:
    yield x, s.op.Transpose(g) if perm is None else g.transpose(map(perm.index, range(len(perm))))


@vjp("Expand")
def expand(s: Site, g: Expr, x: Expr, shape: Expr) -> Grads:
    yield x, g.sum_to(x)
