"""Shapes of the operators where onnx's own inference loses track of which dynamic sizes are equal.

A function takes its inputs' facts and the node's attributes. It returns the first output's shape, or
facts for all outputs, or None to leave the node to onnx.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.shapes import sizes
from onnx_autodiff.compiler.shapes.axes import broadcast_shapes, quotient
from onnx_autodiff.compiler.shapes.facts import Facts, as_data, facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, Sizes, Symbol, product, unknown

Inferred: TypeAlias = Sizes | list[Facts] | None
ShapeRule: TypeAlias = Callable[..., Inferred]
SHAPE_RULES: dict[str, ShapeRule] = {}
# Exporters write "to the end" as a huge number.
_FAR = 2**31 - 1
UNARY = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid "
    "HardSwish LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign "
    "Sqrt Tan Tanh"
)
ARITHMETIC = "Add And Div Max Mean Min Mod Mul Or PRelu Sub Sum Xor"
REDUCTIONS = (
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare"
)


def shape_rule(names: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(function: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def numbers(facts: Facts | None) -> list[int] | None:
    """Return the contents of a constant integer tensor."""
    return None if facts is None or facts.constant is None else list(facts.constant.ravel().tolist())


def reduced_axes(node: ir.Node) -> list[int] | None:
    """Return the axes of a reduction, sorted and counted from the end, if they are known."""
    x, *listed = operands(node)
    rank = facts_of(x).rank
    if not rank:
        return None
    if is_op(node, "GlobalAveragePool"):
        return list(range(2 - rank, 0))
    axes = numbers(facts_of(listed[0])) if listed else []
    if axes == [] and not node.attributes.get_int("noop_with_empty_axes", 0):
        axes = list(range(rank))
    return None if axes is None else sorted(axis % rank - rank for axis in axes)


def as_dimension(size: Size) -> Size:
    """Return a computed size that a valid model uses as a dimension, and that is therefore not negative."""
    return size if sizes.non_negative(size) else sizes.derived("dimension", size)


@shape_rule(f"{UNARY} CumSum LogSoftmax ScatterElements ScatterND Softmax Trilu")
def unchanged(x: Facts, *_: Facts | None, **__: Any) -> Inferred:
    return [Facts(x.dtype, x.shape)]


@shape_rule("Identity")
def identity(x: Facts) -> Inferred:
    return [x]


@shape_rule(ARITHMETIC)
def arithmetic(*operands: Facts, **_: Any) -> Inferred:
    dtype = next((x.dtype for x in operands if x.dtype is not None), None)
    return [Facts(dtype, broadcast_shapes(x.shape for x in operands))]


@shape_rule("Pow")
def power(base: Facts, exponent: Facts) -> Inferred:
    return [Facts(base.dtype, broadcast_shapes([base.shape, exponent.shape]))]


@shape_rule("Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual")
def comparison(*operands: Facts, **_: Any) -> Inferred:
    return [Facts(ir.DataType.BOOL, broadcast_shapes(x.shape for x in operands))]


@shape_rule("Where")
def where(condition: Facts, a: Facts, b: Facts) -> Inferred:
    return [Facts(a.dtype or b.dtype, broadcast_shapes(x.shape for x in (condition, a, b)))]


@shape_rule("Cast")
def cast(x: Facts, *, to: int, **_: Any) -> Inferred:
    return [Facts(ir.DataType(to), x.shape)]


@shape_rule("CastLike")
def cast_like(x: Facts, like: Facts, **_: Any) -> Inferred:
    return [Facts(like.dtype, x.shape)]


@shape_rule("Shape")
def shape_of(x: Facts, *, start: int = 0, end: int | None = None) -> Inferred:
    if x.shape is None:
        return [Facts(ir.DataType.INT64, (unknown(),))]
    part = x.shape[start:end]
    return [Facts(ir.DataType.INT64, (len(part),), as_data(part, ir.DataType.INT64))]


@shape_rule("Size")
def size_of(x: Facts) -> Inferred:
    total = unknown() if x.shape is None else product(x.shape)
    return [Facts(ir.DataType.INT64, (), as_data([total], ir.DataType.INT64).reshape(()))]


@shape_rule("ConstantOfShape")
def constant_of_shape(shape: Facts, *, value: ir.TensorProtocol | None = None) -> Inferred:
    dtype = ir.DataType.FLOAT if value is None else value.dtype
    return [Facts(dtype, None if shape.entries is None else tuple(map(as_dimension, shape.entries)))]


@shape_rule("Expand")
def expand(x: Facts, shape: Facts) -> Inferred:
    if shape.entries is None:
        return None
    return broadcast_shapes([x.shape, tuple(map(as_dimension, shape.entries))])


@shape_rule("Range")
def arange(start: Facts, limit: Facts, delta: Facts, **_: Any) -> Inferred:
    if start.entries is None or limit.entries is None or numbers(delta) != [1]:
        return None
    span = limit.entries[0] - start.entries[0]
    return None if isinstance(span, float) else (sizes.maximum(span, 0),)


@shape_rule("Reshape")
def reshape(x: Facts, shape: Facts, *, allowzero: int = 0) -> Inferred:
    if shape.entries is None:
        return None
    result: list[Size] = []
    for axis, size in enumerate(shape.entries):
        if size == 0 and not allowzero:
            result.append(unknown() if x.shape is None else x.shape[axis])
        elif isinstance(size, Symbol) and not sizes.non_negative(size):
            # It may turn out to be 0 or -1, which both stand for another size.
            result.append(unknown())
        else:
            result.append(size)
    if -1 in result:
        total = unknown() if x.shape is None else product(x.shape)
        result[result.index(-1)] = quotient(total, product(n for n in result if n != -1))
    return tuple(result)


@shape_rule("Flatten")
def flatten(x: Facts, *, axis: int = 1) -> Inferred:
    return None if x.shape is None else (product(x.shape[:axis]), product(x.shape[axis:]))


@shape_rule("Transpose")
def transpose(x: Facts, *, perm: Sequence[int] | None = None) -> Inferred:
    if x.shape is None:
        return None if perm is None else tuple(unknown() for _ in perm)
    return x.shape[::-1] if perm is None else tuple(x.shape[axis] for axis in perm)


@shape_rule("Squeeze")
def squeeze(x: Facts, axes: Facts | None = None) -> Inferred:
    # With an empty list of axes, onnx removes none, and onnxruntime all those of size 1.
    if x.shape is None or (axes is not None and axes.shape != (0,)):
        return [Facts(x.dtype)] if axes is None or axes.shape == (0,) else None
    if x.static_shape is None:
        return [Facts(x.dtype, rank_varies=True)]
    return None if axes is None else [Facts(x.dtype)]


@shape_rule("Unsqueeze")
def unsqueeze(x: Facts, axes: Facts) -> Inferred:
    new = numbers(axes)
    if x.shape is None or new is None:
        return None
    rank, old = len(x.shape) + len(new), iter(x.shape)
    return tuple(1 if axis in new or axis - rank in new else next(old) for axis in range(rank))


@shape_rule("Gather")
def gather(x: Facts, indices: Facts, *, axis: int = 0) -> Inferred:
    if not x.shape or indices.shape is None:
        return None
    axis %= len(x.shape)
    return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


@shape_rule("Concat")
def concat(*parts: Facts, axis: int) -> Inferred:
    shapes = [part.shape for part in parts if part.shape]
    if not shapes or len({len(shape) for shape in shapes}) > 1:
        return None
    # onnxruntime skips an empty part whatever its other sizes are.
    filled = [shape for shape in shapes if shape[axis] != 0] or shapes
    result = [
        min(options, key=lambda n: (isinstance(n, Symbol), sizes.born(n)))
        for options in zip(*filled, strict=True)
    ]
    result[axis] = sum(shape[axis] for shape in shapes) if len(shapes) == len(parts) else unknown()
    return tuple(result)


@shape_rule("Slice")
def sliced(
    x: Facts, starts: Facts, ends: Facts, axes: Facts | None = None, steps: Facts | None = None
) -> Inferred:
    if x.shape is None:
        return None
    first, last = starts.entries, ends.entries
    along = numbers(axes) if axes is not None else None if first is None else range(len(first))
    strides = numbers(steps) if steps is not None else [1] * len(x.shape)
    if along is None:
        return tuple(unknown() for _ in x.shape)
    result = list(x.shape)
    for i, axis in enumerate(along):
        result[axis] = (
            _slice_length(x.shape[axis], first[i], last[i], strides[i])
            if first and last and strides
            else unknown()
        )
    return tuple(result)


def _slice_length(size: Size, start: Size, end: Size, step: int) -> Size:
    if step < 0 and isinstance(end, int) and end >= _FAR:
        # The standard finds nothing here, and onnxruntime walks to the front.
        return sizes.derived("slice", size, start, end, step)
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(size)[max(start, -size) : end : step])

    def position(index: Size) -> Size | None:
        if isinstance(index, int) and abs(index) >= _FAR:
            return size if index > 0 else 0
        if sizes.non_negative(index):
            return sizes.minimum(index, size)
        return sizes.maximum(index + size, 0) if isinstance(index, int) else None

    low, high = position(start), position(end)
    if step == -1 and start == -1 and isinstance(end, int) and end <= -_FAR:
        return size
    if step < 0 or low is None or high is None:
        return sizes.derived("slice", size, start, end, step)
    return sizes.floor_divide(sizes.maximum(high - low, 0) + step - 1, step)


@shape_rule("Pad")
def pad(x: Facts, pads: Facts, value: Facts | None = None, axes: Facts | None = None, **_: Any) -> Inferred:
    if x.shape is None:
        return None
    along = range(len(x.shape)) if axes is None else numbers(axes)
    if along is None or pads.entries is None:
        return tuple(unknown() for _ in x.shape)
    result = list(x.shape)
    for i, axis in enumerate(along):
        result[axis] = as_dimension(result[axis] + pads.entries[i] + pads.entries[i + len(along)])
    return tuple(result)


@shape_rule("Tile")
def tile(x: Facts, repeats: Facts) -> Inferred:
    if x.shape is None or repeats.entries is None:
        return None
    return tuple(size * as_dimension(count) for size, count in zip(x.shape, repeats.entries, strict=True))


@shape_rule(REDUCTIONS)
def reduce(
    x: Facts, axes: Facts | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Inferred:
    along = [] if axes is None else numbers(axes)
    if along == [] and not (noop_with_empty_axes or keepdims):
        return ()
    if x.shape is None:
        return [Facts(x.dtype)]
    if along is None:
        count = axes and axes.entries and len(axes.entries)
        rank = len(x.shape) if keepdims else len(x.shape) - count if count else None
        return [Facts(x.dtype, None if rank is None else tuple(unknown() for _ in range(rank)))]
    gone = {axis % len(x.shape) for axis in along or (() if noop_with_empty_axes else range(len(x.shape)))}
    return tuple(1 if i in gone else n for i, n in enumerate(x.shape) if keepdims or i not in gone)


@shape_rule("MatMul")
def matmul(a: Facts, b: Facts) -> Inferred:
    if not a.shape or not b.shape:
        return None
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]]) or ()
    return (*batch, *a.shape[-2:-1], *(b.shape[-1:] if len(b.shape) > 1 else ()))


@shape_rule("Gemm")
def gemm(
    a: Facts, b: Facts, c: Facts | None = None, *, transA: int = 0, transB: int = 0, **_: Any
) -> Inferred:
    return (a.shape[transA] if a.shape else unknown(), b.shape[1 - transB] if b.shape else unknown())
