"""Vectorises the linear part of a graph over directions (vmap): each of its values gains a first axis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import call
from onnx_autodiff.compiler.build.expr import Builder, Dim, Expr, prod
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph.graphs import operator_name
from onnx_autodiff.compiler.graph.op_sets import ELEMENTWISE
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.inference import attribute_values

Result = Expr | list[Expr]
_RULES: dict[str, Callable[..., Result]] = {}


class Batch:
    """The first argument of every batching rule, which gets the node's inputs and attributes after it."""

    node: ir.Node

    def __init__(self, op: Builder, size: Dim, batched: Mapping[ir.Value, Expr]) -> None:
        self.op, self.size, self._values = op, size, dict(batched)
        self._batched = {x.value for x in batched.values()}

    def run(self, nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> list[Expr]:
        """Emit `nodes` for all directions, and return `results`. Without a rule, raise Unsupported."""
        for self.node in nodes:
            if (rule := _RULES.get(operator_name(self.node))) is None:
                raise Unsupported(f"{self.node.op_type} has no batching rule")
            inputs = [None if x is None else self._read(x) for x in self.node.inputs]
            if not any(map(self.has, inputs)):  # It computes with a shape, which all directions share.
                found = self.again(*inputs)
            else:
                found = call(rule, [self, *inputs], attribute_values(self.node))
            for y, x in zip(self.node.outputs, found if isinstance(found, list) else [found], strict=True):
                if self.node.op_type != "Shape" and any(map(self.has, inputs)):
                    x = self._recorded(x, y)
                self._values[y] = x
        return [self.spread(self._read(y)) for y in results]

    def _read(self, value: ir.Value) -> Expr:
        return self._values[value] if value in self._values else self.op.wrap(value)

    def _recorded(self, x: Expr, unbatched: ir.Value) -> Expr:
        self._batched.add(x.value)
        if (facts := facts_of(unbatched)).shape is None:
            return x
        return self.op.known_as(x, facts.with_axis(0, self.op.size_of(self.size)))

    def has(self, x: Expr | None) -> bool:
        return x is not None and x.value in self._batched

    def rank(self, x: Expr) -> int:
        """Return the rank for one direction."""
        return x.rank - self.has(x)

    def aligned(self, x: Expr, rank: int) -> Expr:
        """Return `x`, ready to broadcast with tensors that have this rank for one direction."""
        return x.unsqueeze(range(1, 1 + rank - self.rank(x))) if self.has(x) else x

    def spread(self, x: Expr) -> Expr:
        return x if self.has(x) else x.expand([self.size, *x.shape])

    def shared(self, *operands: Expr | None) -> None:
        if any(map(self.has, operands)):
            raise Unsupported(f"an operand of {self.node.op_type} differs between directions")

    def again(self, *inputs: Any, **changed: Any) -> Result:
        node = self.node
        return self.op.multi(node.op_type, len(node.outputs), *inputs, **attribute_values(node) | changed)


def _rule(*names: str) -> Callable[[Callable[..., Result]], None]:
    return lambda function: _RULES.update(dict.fromkeys(names, function))


def _moved(axis: int) -> int:
    return axis + (axis >= 0)


def _moved_all(axes: Expr) -> list[int]:
    if axes.ints is None:
        raise Unsupported("the axes are not constant")
    return list(map(_moved, axes.ints))


@_rule(*ELEMENTWISE, "IsInf", "Mod")
def _elementwise(b: Batch, *operands: Expr | None, **_: Any) -> Result:
    rank = max(b.rank(x) for x in operands if x is not None)
    return b.again(*(None if x is None else b.aligned(x, rank) for x in operands))


@_rule("Shape")
def _shape(b: Batch, x: Expr, *, start: int = 0, end: int | None = None) -> Result:
    return b.op.pack(x.shape[1:][start:end])


@_rule("ConstantOfShape", "Range")
def _generator(b: Batch, *operands: Expr, **_: Any) -> Result:
    raise Unsupported("a shape differs between directions")


@_rule("Reshape")
def _reshape(b: Batch, x: Expr, shape: Expr, *, allowzero: int = 0) -> Result:
    b.shared(shape)
    return b.again(x, b.op.concat([b.op.pack([b.size]), shape]))


@_rule("Flatten")
def _flatten(b: Batch, x: Expr, *, axis: int = 1) -> Result:
    return x.reshape([b.size, prod(x.shape[1:][:axis]), prod(x.shape[1:][axis:])])


@_rule("Squeeze", "Unsqueeze")
def _squeeze(b: Batch, x: Expr, axes: Expr) -> Result:
    return b.again(x, _moved_all(axes))


@_rule("Transpose")
def _transpose(b: Batch, x: Expr, *, perm: Sequence[int] = ()) -> Result:
    return x.transpose([0, *map(_moved, perm or reversed(range(b.rank(x))))])


@_rule("Expand")
def _expand(b: Batch, x: Expr, shape: Expr) -> Result:
    b.shared(shape)
    return b.again(b.aligned(x, b.op.wrap(b.node.outputs[0]).rank), shape)


@_rule("ReduceMean", "ReduceSum")
def _reduce(
    b: Batch, x: Expr, axes: Expr | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Result:
    listed = [] if axes is None else _moved_all(axes)
    return x.reduce(
        b.node.op_type, listed if listed or noop_with_empty_axes else range(1, x.rank), bool(keepdims)
    )


@_rule("Slice")
def _slice(
    b: Batch, x: Expr, starts: Expr, ends: Expr, axes: Expr | None = None, steps: Expr | None = None
) -> Result:
    b.shared(starts, ends, steps)
    moved = b.op.arange(starts.shape[0]) + 1 if axes is None else _moved_all(axes)
    return b.again(x, starts, ends, b.op.tensor(moved, starts.dtype), steps)


@_rule("Gather", "Split")
def _along_axis(b: Batch, x: Expr, other: Expr | None = None, *, axis: int = 0, **_: Any) -> Result:
    b.shared(other)
    return b.again(x, other, axis=_moved(axis))


@_rule("Concat", "GatherElements", "ScatterElements")
def _all_along_axis(b: Batch, *operands: Expr, axis: int = 0, **_: Any) -> Result:
    return b.again(*map(b.spread, operands), axis=_moved(axis))


@_rule("CumSum")
def _cumulative_sum(b: Batch, x: Expr, axis: Expr, **_: Any) -> Result:
    return b.again(x, _moved_all(axis)[0])


@_rule("Pad")
def _pad(
    b: Batch, x: Expr, pads: Expr, value: Expr | None = None, axes: Expr | None = None, **_: Any
) -> Result:
    b.shared(pads, value)
    return b.again(x, pads, value, list(range(1, x.rank)) if axes is None else _moved_all(axes))


@_rule("MatMul")
def _matmul(b: Batch, left: Expr, right: Expr) -> Result:
    if min(b.rank(left), b.rank(right)) < 2:
        raise Unsupported("an operand of MatMul is a vector")
    rank = max(b.rank(left), b.rank(right))
    return b.aligned(left, rank) @ b.aligned(right, rank)


@_rule("Gemm")
def _gemm(
    b: Batch,
    left: Expr,
    right: Expr,
    added: Expr | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Result:
    left = left.mT if transA else left
    if b.has(right):
        product = left @ (right.mT if transB else right) * alpha
    else:  # One large product, without a transposed copy of the weight.
        rows = left.reshape([prod(left.shape[:-1]), left.shape[-1]])
        product = b.op.Gemm(rows, right, transB=transB, alpha=alpha)
        product = product.reshape([*left.shape[:-1], product.shape[1]])
    return product if added is None else product + b.aligned(added, 2) * beta


@_rule("AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool")
def _over_images(b: Batch, x: Expr, *weights: Expr | None, **_: Any) -> Result:
    b.shared(*weights)
    images = x.reshape([prod(x.shape[:2]), *x.shape[2:]])
    y = b.op.emit(b.node.op_type, images, *weights, **attribute_values(b.node))
    return y.reshape([*x.shape[:2], *y.shape[1:]])
