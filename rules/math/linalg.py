"""Matrix products."""

from __future__ import annotations

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr, prod


def as_rows(x: Expr) -> Expr:
    """Return `x` as a matrix, with all axes but the last merged."""
    return x.reshape([prod(x.shape[:-1]), x.shape[-1]])


@vjp("MatMul", reduces=True)
def matmul(s: Site, g: Expr, a: Expr, b: Expr) -> Grads:
    if b.facts.rank == 2 and a.facts.rank != 1:
        # One large Gemm beats a batch of products that then has to be summed.
        rows = g.reshape([-1, b.shape[1]]) if a.facts.rank is None else as_rows(g)
        if s.needs(a):
            yield a, s.op.Gemm(rows, b, transB=1).reshape_as(a)
        if s.needs(b):
            yield (
                b,
                s.op.Gemm(
                    a.reshape([-1, b.shape[0]]) if a.facts.rank is None else as_rows(a), rows, transA=1
                ),
            )
        return
    left, right = a, b
    if b.rank == 1:
        right, g = b.unsqueeze(1), g.unsqueeze(g.rank)
    if a.rank == 1:
        left, g = a.unsqueeze(0), g.unsqueeze(g.rank - 1)
    if s.needs(a):
        yield a, _with_batch_of(g @ right.mT, left).reshape_as(a)
    if s.needs(b):
        yield b, _with_batch_of(left.mT @ g, right).reshape_as(b)


def _with_batch_of(product: Expr, operand: Expr) -> Expr:
    """Undo the broadcasting of a matrix's leading axes."""
    return product.sized([*product.shape[:-2], *operand.shape[-2:]]).sum_to(operand)


@vjp("Gemm", reduces=True)
def gemm(
    s: Site,
    g: Expr,
    a: Expr,
    b: Expr,
    c: Expr | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Grads:
    def product(left: Expr, flip_left: int, right: Expr, flip_right: int) -> Expr:
        return s.op.Gemm(left, right, transA=flip_left, transB=flip_right, alpha=alpha)

    if s.needs(a):
        yield a, product(b, transB, g, 1) if transA else product(g, 0, b, 1 - transB)
    if s.needs(b):
        yield b, product(g, 1, a, transA) if transB else product(a, 1 - transA, g, 0)
    if s.needs(c):
        yield c, g.sum_to(c) * beta
