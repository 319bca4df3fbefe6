"""Det. Its gradient is the matrix of cofactors, which exists for singular matrices too."""

from __future__ import annotations

from onnx_autodiff.compiler.autodiff.registry import Grads, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import Expr

# All cofactors at once take the fourth power of the size in memory, so larger matrices go row by row.
_SMALL = 8


@vjp("Det", reduces=True)
def det(s: Site, g: Expr, x: Expr) -> Grads:
    size = x.shape[-1]
    numbers = s.op.arange(size)
    identity = numbers.unsqueeze(1).equals(numbers).cast(x.dtype)

    def one_row(index: Expr, _: list[Expr]) -> control_flow.Step:
        return [], [_cofactors(x, identity.take([index]), identity)]

    if isinstance(size, int) and size <= _SMALL:
        cofactors = _cofactors(x, identity, identity)
    else:
        _, (rows,) = control_flow.loop(s.op, size, [], one_row)
        cofactors = rows.move_axis(0, -2).reshape_as(x)
    yield x, g.unsqueeze([x.rank - 2, x.rank - 1]) * cofactors


def _cofactors(x: Expr, rows: Expr, identity: Expr) -> Expr:
    """Return the cofactors of the one-hot `rows`.

    Cofactor (i, j) is the determinant with unit vector j as row i.
    """
    replaced = rows.unsqueeze([1, 3])
    return x.op.Det(x.unsqueeze([x.rank - 2, x.rank - 1]) * (1 - replaced) + replaced * identity.unsqueeze(1))
