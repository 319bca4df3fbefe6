"""The language of the rules: tensors in a graph under construction, with NumPy's operators and methods."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.build.emitter import Emitter, Tensor
from onnx_autodiff.compiler.build.workspace import Workspace
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.shapes.facts import HALF_TYPES, Array, Facts, facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, Symbol, unknown

FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
INT32, INT64 = ir.DataType.INT32, ir.DataType.INT64
END = 2**63 - 1


@dataclass(frozen=True, eq=False, slots=True)
class Expr(Tensor):
    """A tensor with its facts. Each operator or method emits nodes through `op`."""

    op: Builder
    # The forward tensor that this stands for, if it is one.
    source: ir.Value | None = None

    @property
    def dtype(self) -> ir.DataType:
        if self.facts.dtype is None:
            raise self._unknown("type")
        return self.facts.dtype

    @property
    def rank(self) -> int:
        if self.facts.shape is None:
            raise self._unknown("rank")
        return len(self.facts.shape)

    def _unknown(self, what: str) -> Unsupported:
        cause = f" after {self.facts.lost_at}" if self.facts.lost_at else ""
        return Unsupported(
            f"the {what} of '{self.value.name}' is unknown{cause}; declare it in the model's value_info"
        )

    @property
    def shape(self) -> tuple[Dim, ...]:
        """Numbers where sizes are known, and scalars where not. Provably equal sizes compare equal."""
        return tuple(self.op.size(self, axis) for axis in range(self.rank))

    @property
    def shape_tensor(self) -> Expr:
        """The shape as a vector, whether or not the rank is known."""
        return self.op.Shape(self) if self.facts.shape is None else self.op.pack(self.shape)

    @property
    def constant(self) -> Array | None:
        """The contents, if they are few and fixed."""
        return self.facts.constant

    @property
    def ints(self) -> list[int] | None:
        return None if self.constant is None else [int(entry) for entry in self.constant.flat]

    def same_shape(self, other: Expr) -> bool:
        return self.facts.shape is not None and self.facts.shape == other.facts.shape

    def shaped_as(self, other: Expr) -> Expr:
        """Return this tensor, with the caller's word that it has the shape of `other`. Emits nothing."""
        if other.facts.shape is None or self.same_shape(other):
            return self
        return replace(self, facts=replace(other.facts, dtype=self.facts.dtype, data=None))

    def sized(self, shape: Sequence[Dim]) -> Expr:
        """Return this tensor, with the caller's word that it has this shape. Emits nothing."""
        return replace(self, facts=replace(self.facts, shape=tuple(map(self.op.size_of, shape))))

    def __bool__(self) -> bool:
        raise TypeError("The truth of a tensor is only known at run time.")

    def __add__(self, other: Operand) -> Expr:
        return self if other == 0 else self.op.Add(self, other)

    def __sub__(self, other: Operand) -> Expr:
        return self if other == 0 else self.op.Sub(self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return self.op.Sub(other, self)

    def __mul__(self, other: Operand) -> Expr:
        return self if other == 1 else self.op.Mul(self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return self if other == 1 else self.op.Div(self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return self.op.Div(other, self)

    __radd__ = __add__
    __rmul__ = __mul__
    # ONNX rounds integer quotients towards zero, so this is for operands that are not negative.
    __floordiv__ = __truediv__
    __rfloordiv__ = __rtruediv__

    def __mod__(self, other: Operand) -> Expr:
        return self.op.Mod(self, other)

    def __rmod__(self, other: Operand) -> Expr:
        return self.op.Mod(other, self)

    def __pow__(self, exponent: Operand) -> Expr:
        if exponent in (1, 2):
            return self if exponent == 1 else self * self
        return self.op.Pow(self, self.op.tensor(exponent, self.dtype))

    def __matmul__(self, other: Expr) -> Expr:
        return self.op.MatMul(self, other)

    def __neg__(self) -> Expr:
        return self.op.Neg(self)

    def __lt__(self, other: Operand) -> Expr:
        return self.op.Less(self, other)

    def __le__(self, other: Operand) -> Expr:
        return self.op.LessOrEqual(self, other)

    def __gt__(self, other: Operand) -> Expr:
        return self.op.Greater(self, other)

    def __ge__(self, other: Operand) -> Expr:
        return self.op.GreaterOrEqual(self, other)

    def equals(self, other: Operand) -> Expr:
        return self.op.Equal(self, other)

    def __and__(self, other: Expr) -> Expr:
        return self.op.And(self, other)

    def __or__(self, other: Expr) -> Expr:
        return self.op.Or(self, other)

    def __invert__(self) -> Expr:
        return self.op.Not(self)

    def cast(self, dtype: ir.DataType) -> Expr:
        return self if self.facts.dtype == dtype else self.op.Cast(self, to=dtype)

    def sum(self, axes: Axes | None = None, keepdims: bool = False) -> Expr:
        return self.reduce("ReduceSum", axes, keepdims)

    def mean(self, axes: Axes | None = None, keepdims: bool = False) -> Expr:
        return self.reduce("ReduceMean", axes, keepdims)

    def reduce(self, op_type: str, axes: Axes | None = None, keepdims: bool = False) -> Expr:
        """Reduce along `axes`: all of them for None, and none for an empty list."""
        if axes is None:
            return self.op.emit(op_type, self, keepdims=keepdims)
        if isinstance(axes, Expr):
            return self.op.emit(op_type, self, axes, keepdims=keepdims, noop_with_empty_axes=1)
        # onnxruntime ignores a negative axis when the tensor is empty.
        listed = [axis % self.facts.rank if self.facts.rank else axis for axis in _listed(axes)]
        return self.op.emit(op_type, self, listed, keepdims=keepdims) if listed else self

    def sum_to(self, target: Expr) -> Expr:
        """Undo the broadcasting that took `target` to this tensor's shape."""
        mine, theirs = self.facts.shape, target.facts.shape
        if mine is None or theirs is None:
            return self._sum_to_any_rank(target)
        if mine == theirs:
            return self
        lead = len(mine) - len(theirs)
        if lead < 0:  # A bound of Clip may be a vector of one entry, although the result is a scalar.
            return self.reshape(target.shape_tensor).shaped_as(target)
        padded = (1,) * lead + theirs
        differing = [axis for axis in range(len(mine)) if mine[axis] != padded[axis] and mine[axis] != 1]
        ones = [axis for axis in differing if padded[axis] == 1]
        doubtful = [axis for axis in differing if not isinstance(padded[axis], int)]
        if not doubtful and lead and ones == list(range(lead)):
            return self.sum(ones).shaped_as(target)
        total = self.sum(ones, keepdims=True)
        if doubtful:
            total = total._sum_copies({axis: target.shape[axis - lead] for axis in doubtful})
        return total.squeeze(range(lead)).shaped_as(target)

    def _sum_copies(self, sizes: Mapping[int, Dim]) -> Expr:
        """Sum each of these axes down to its size there, which is either its own or 1.

        OpenVINO needs to know a reduction's axes, and onnxruntime's ReduceSum is slow on those of size 1.
        So each axis is split into copies and entries, and a product with ones sums the copies.
        """
        op, result = self.op, [sizes.get(axis, size) for axis, size in enumerate(self.shape)]
        copies = [self.shape[axis] // op.maximum(size, 1) for axis, size in sizes.items()]
        runs = [prod(result[start:end]) for start, end in pairwise([0, *sizes, len(result)])]
        split = [runs[0], *(n for pair in zip(copies, runs[1:], strict=True) for n in pair)]
        order = [*range(1, len(split), 2), *range(0, len(split), 2)]
        # Nothing has to move where the only copies already come first.
        rows = self if len(copies) == 1 and runs[0] == 1 else self.reshape(split).transpose(order)
        ones = op.full([1, prod(copies)], 1, self.dtype)
        return (ones @ rows.reshape([prod(copies), prod(result)])).reshape(result)

    def _sum_to_any_rank(self, target: Expr) -> Expr:
        if target.facts.shape == ():
            return self.sum()
        op, wanted = self.op, target.shape_tensor
        lead = op.Shape(self.shape_tensor) - op.Shape(wanted)
        padded = op.concat([op.full(lead, 1, INT64), wanted])
        return self.sum(op.NonZero(padded.equals(1)).reshape([-1]), keepdims=True).reshape_as(target)

    def reshape(self, shape: Sequence[Dim] | Expr) -> Expr:
        """Return this tensor in another shape.

        A 0 means 0. A -1 stands for the rest, and is only safe beside positive numbers.
        """
        op = self.op
        if isinstance(shape, Expr):
            return op.Reshape(self._unreshaped(), shape, allowzero=1)
        sizes = tuple(map(op.size_of, shape))
        if sizes == self.facts.shape:
            return self
        source = self._unreshaped()
        if sizes == source.facts.shape:
            return source
        dynamic = [isinstance(dim, Expr) for dim in shape]
        if sum(dynamic) == 1 and all(dim > 0 for dim in shape if isinstance(dim, int)):
            result = op.Reshape(source, [-1 if isinstance(dim, Expr) else dim for dim in shape])
        else:
            literal_zero = -1 not in sizes and (any(dynamic) or 0 in sizes)
            result = op.Reshape(source, shape, allowzero=1 if literal_zero else None)
        return result if -1 in sizes else result.sized(shape)

    def reshape_as(self, other: Expr) -> Expr:
        return self.reshape(other.shape_tensor if other.facts.shape is None else other.shape).shaped_as(other)

    def _unreshaped(self) -> Expr:
        source = self.op.operand_of(self, "Reshape")
        return self if source is None else source

    def expand(self, shape: Sequence[Dim] | Expr) -> Expr:
        if not isinstance(shape, Expr) and tuple(map(self.op.size_of, shape)) == self.facts.shape:
            return self
        return self.op.Expand(self, shape)

    def expand_as(self, other: Expr) -> Expr:
        return self if self.same_shape(other) else self.op.Expand(self, other.shape_tensor).shaped_as(other)

    def transpose(self, perm: Iterable[int]) -> Expr:
        order, source = list(perm), self.op.operand_of(self, "Transpose")
        if order == sorted(order):
            return self
        if source is not None and (producer := self.value.producer()) is not None:
            earlier = producer.attributes.get_ints("perm") or range(len(order))[::-1]
            return source.transpose(earlier[axis] for axis in order)
        return self.op.Transpose(self, perm=order)

    def move_axis(self, source: int, destination: int) -> Expr:
        order = [axis for axis in range(self.rank) if axis != source % self.rank]
        order.insert(destination % self.rank, source % self.rank)
        return self.transpose(order)

    @property
    def mT(self) -> Expr:
        """With the last two axes swapped."""
        return self.move_axis(-1, -2)

    def unsqueeze(self, axes: int | Iterable[int]) -> Expr:
        return self.op.Unsqueeze(self, listed) if (listed := _listed(axes)) else self

    def squeeze(self, axes: int | Iterable[int]) -> Expr:
        return self.op.Squeeze(self, listed) if (listed := _listed(axes)) else self

    def slice(self, axis: int, start: Dim, end: Dim = END, step: Dim = 1) -> Expr:
        return self.op.Slice(self, [start], [end], [axis], None if step == 1 else [step])

    def take(self, indices: Dim | Sequence[Dim] | Array, axis: int = 0) -> Expr:
        return self.op.Gather(self, indices, axis=axis)


# A size: a number, or an int64 scalar that holds it at run time. Python's operators work on both.
Dim: TypeAlias = int | Expr
Operand: TypeAlias = Expr | float
Axes: TypeAlias = int | Iterable[int] | Expr


class Builder(Emitter[Expr]):
    """Emits nodes as `Emitter` does, and builds sizes and tensors from what is known of them."""

    def __init__(self, context: Workspace, graph: ir.Graph | None = None, prefix: str = "autodiff") -> None:
        super().__init__(context, graph, prefix)
        self._size_sources: dict[Size, tuple[Expr, int]] = {}

    def wrap(self, value: ir.Value) -> Expr:
        return Expr(value, facts_of(value), self)

    def tensor(self, x: Expr | float | Array | Sequence[Dim], dtype: ir.DataType | None = None) -> Expr:
        if not isinstance(x, Expr):
            dynamic = isinstance(x, Sequence) and any(isinstance(entry, Expr) for entry in x)
            x = self.pack(x) if isinstance(x, Sequence) and dynamic else self.constant(x, dtype)
        return x if dtype is None else x.cast(dtype)

    def offer_sizes(self, x: Expr) -> None:
        """Read dynamic sizes from `x` where it has them, rather than from a tensor kept only for that."""
        for axis, size in enumerate(() if x.facts.containers else x.facts.shape or ()):
            if isinstance(size, Symbol):
                self._size_sources.setdefault(size, (x, axis))

    def offered_shape(self, facts: Facts) -> list[Dim] | None:
        """Return the shape in `facts`, if each of its dynamic sizes was offered."""
        if facts.shape is None or any(
            isinstance(n, Symbol) and n not in self._size_sources for n in facts.shape
        ):
            return None
        return [n if isinstance(n, int) else self.size(*self._size_sources[n]) for n in facts.shape]

    def size(self, x: Expr, axis: int) -> Dim:
        size = (x.facts.shape or ())[axis]
        if isinstance(size, int):
            return size
        key = (INT64, (), (size,))
        if key not in self._shared:
            source, axis = self._size_sources.get(size, (x, axis))
            self._shared[key] = [self.Shape(source).take(axis)]
        return self._shared[key][0]

    def size_of(self, dim: Dim) -> Size:
        """Return what is provable about a size."""
        if not isinstance(dim, Expr):
            return int(dim)
        return dim.facts.entries[0] if dim.facts.entries else unknown()

    def pack(self, dims: Iterable[Dim]) -> Expr:
        """Return sizes as an int64 vector."""
        listed = list(dims)
        sizes = tuple(map(self.size_of, listed))
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes, INT64)
        if known := self._shared.get((INT64, (len(sizes),), sizes)):
            return known[0]
        return self.concat(
            [x.cast(INT64).unsqueeze(0) if isinstance(x, Expr) else self.pack([x]) for x in listed]
        )

    def concat(self, parts: Sequence[Expr], axis: int = 0) -> Expr:
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=axis)

    def full(self, shape: Sequence[Dim] | Expr, value: float, dtype: ir.DataType) -> Expr:
        if not isinstance(shape, Expr) and not shape:
            return self.constant(value, dtype)
        return self.ConstantOfShape(shape, value=np.array([value], dtype.numpy()))

    def zeros_like(self, x: Expr, dtype: ir.DataType | None = None) -> Expr:
        return self.full([] if x.facts.shape == () else x.shape_tensor, 0, dtype or x.dtype).shaped_as(x)

    def arange(self, end: Dim, start: Dim = 0, step: Dim = 1) -> Expr:
        return self.Range(start, end, step)

    def where(self, condition: Expr, a: Operand, b: Operand) -> Expr:
        """Return a Where. It costs five multiplications, so use it only where infinity or NaN can arise."""
        return self.Where(condition, a, b)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.Min(a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.Max(a, b)


def prod(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    # Numbers first, so that they are multiplied now.
    for dim in sorted(dims, key=lambda dim: isinstance(dim, Expr)):
        result = result * dim
    return result


def widened(x: Expr) -> Expr:
    """Return `x` in at least single precision, for the sums and counts that overflow in half."""
    return x.cast(FLOAT) if x.dtype in HALF_TYPES else x


def _listed(axes: int | Iterable[int]) -> list[int]:
    return [axes] if isinstance(axes, int) else list(axes)
