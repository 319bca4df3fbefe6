"""The gradient of products of many factors, some of which may be zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from onnx_autodiff.compiler.build.expr import Expr

Map: TypeAlias = Callable[[Expr], Expr]


def product_gradient(g: Expr, x: Expr, *, multiply: Map, add: Map, spread: Map) -> Expr:
    """The gradient of `multiply(x)`. `add` sums the same groups of entries, and `spread` is its transpose.

    Zeros are counted instead of divided by. Where a product has one zero besides the factor in question,
    that zero stays in the formula as a variable, which makes second derivatives exact. Third derivatives
    by three zeros of the same product come out as 0.
    """
    op, is_zero = x.op, x.equals(0)
    nonzero, zero = op.where(is_zero, 1, x), op.where(is_zero, x, 0)
    rest, zeros, count = g * multiply(nonzero), add(zero), add(is_zero.cast(x.dtype))
    with_none, with_one, with_two = (op.where(count.equals(n), rest, 0) for n in range(3))
    at_zeros = spread(with_one + with_two * zeros) - zero * spread(with_two)
    return op.where(is_zero, at_zeros, spread(with_none + with_one * zeros) / nonzero)
