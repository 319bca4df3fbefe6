"""Respells what onnxruntime's WebGPU provider computes wrongly, or lacks and would leave to the host."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.autodiff.residuals import keeps_forward_model
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Dim, Expr, widened
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.graphs import operands
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.passes.base.results import TrainingModel
from onnx_autodiff.rules.image.windows import with_rank
from onnx_autodiff.rules.tensor.index import zero_pad

_MOST_PARTS = 7
_DEVICE_TYPES = (FLOAT, ir.DataType.FLOAT16)


def respell_for_device(training: TrainingModel) -> None:
    context, keeps_source = training.context, keeps_forward_model(training.options)
    for graph in training.graphs:
        op = Builder(context)
        for node in list(graph):
            spelling = None if node.domain else _SPELLINGS.get(node.op_type)
            if (
                spelling is None
                or context.effects.of_node(node)
                or (keeps_source and not context.is_generated(node))
            ):
                continue
            if not any(facts_of(x).dtype in _DEVICE_TYPES for x in (*operands(node), *node.outputs)):
                continue
            with op.serving(node.name or node.op_type) as emitted:
                result = spelling(*map(op.wrap, operands(node)), **attribute_values(node))
                if result is None:
                    continue
                results = zip([result] if isinstance(result, Expr) else result, node.outputs, strict=True)
                substitute(op, node, [op.known_as(op.copy(x), facts_of(y)) for x, y in results])
            placement.accompany(emitted, node)


def _sum(first: Expr, *others: Expr) -> Expr:
    """In pairs, so that the rounding error of many terms grows slowly."""
    terms = [first, *others]
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=False)] + terms[len(terms) // 2 * 2 :]
    return terms[0]


def _filled(shape: Expr, *, value: ir.TensorProtocol | None = None) -> Expr:
    return shape.op.Expand(shape.op.constant(0.0 if value is None else value.numpy().reshape(())), shape)


def _log_softmax(x: Expr, *, axis: int = -1) -> Expr:
    """Any shift will do. A rounded one has no tangent, so the check sees the cancellation that is there."""
    wide = widened(x)
    shifted = wide - x.op.Ceil(wide.reduce("ReduceMax", axis, keepdims=True))
    return (shifted - x.op.Log(x.op.Exp(shifted).sum(axis, keepdims=True))).cast(x.dtype)


def _is_infinite(x: Expr, *, detect_negative: int = 1, detect_positive: int = 1) -> Expr:
    if detect_negative and detect_positive:
        return x.op.Abs(x).equals(math.inf)
    return x.equals(math.inf if detect_positive else -math.inf if detect_negative else math.nan)


def _extremum(beats: Callable[[Expr, Expr], Expr], best: Expr, *others: Expr) -> Expr:
    op = best.op
    for x in others:
        best = op.where(beats(x, best), x, best)
        if x.constant is None or np.isnan(x.constant).any():
            best = op.where(x.equals(x), best, x)  # A NaN wins.
    return best


def _split(x: Expr, sizes: Expr | None = None, *, axis: int = 0, **_: Any) -> list[Expr] | None:
    """A shader may bind as few as eight buffers."""
    count = None if sizes is None else sizes.facts.static_shape
    if sizes is None or count is None or count[0] <= _MOST_PARTS:
        return None
    lengths: list[Dim] = [*(sizes.ints or map(sizes.take, range(count[0])))]
    ends = itertools.accumulate(lengths, initial=0)
    return [x.slice(axis, start, end) for start, end in itertools.pairwise(ends)]


def _conv(x: Expr, w: Expr, bias: Expr | None = None, *, group: int = 1, **attributes: Any) -> Expr | None:
    """Its Conv is silently wrong for some numbers of channels, which zeros fill up to a multiple of 4.

    Those are 6, 9, 15, 18... inputs and, in 1.27, 5, 6, 7, 9... outputs a group. In a weight's gradient
    the inputs are the batch, and so may be dynamic.
    """
    if w.facts.shape is None:
        return None
    op, (filters, channels, *kernel) = x.op, w.shape
    if group == 1:
        if isinstance(channels, int) and (channels % 3 or channels % 4 == 0 or channels == 3):
            return None
        padded = (_filled_up(with_rank(operand, w.rank), 1, channels) for operand in (x, w))
        return op.Conv(*padded, bias, **attributes)
    if not isinstance(filters, int) or (outputs := filters // group) < 4 or outputs % 4 == 0:
        return None
    wide = _filled_up(w.reshape([group, outputs, channels, *kernel]), 1, outputs)
    y = op.Conv(x, wide.reshape([group * wide.shape[1], channels, *kernel]), group=group, **attributes)
    kept = np.arange(group)[:, None] * (outputs + -outputs % 4) + np.arange(outputs)
    return _plus(y.take(kept.ravel(), 1), bias, w.rank)


def _conv_transpose(
    x: Expr, w: Expr, bias: Expr | None = None, *, group: int = 1, **attributes: Any
) -> Expr | None:
    """It is silently wrong for groups of an even number of inputs and one output, so they get a second."""
    filters, outputs, *_ = w.facts.shape or (1, None)
    if group == 1 or outputs != 1 or (isinstance(filters, int) and filters // group % 2):
        return None
    y = x.op.ConvTranspose(x, zero_pad(w, {1: (0, 1)}), group=group, **attributes)
    return _plus(y.slice(1, 0, step=2), bias, w.rank)


def _filled_up(x: Expr, axis: int, size: Dim) -> Expr:
    return zero_pad(x, {axis: (0, 3 - (size + 3) % 4)})


def _plus(y: Expr, bias: Expr | None, rank: int) -> Expr:
    return y if bias is None else y + bias.unsqueeze(range(1, rank - 1))


def _prelu(x: Expr, slope: Expr) -> Expr:
    return x.op.where(x > 0, x, x * slope)


_SPELLINGS: dict[str, Callable[..., Expr | list[Expr] | None]] = {
    "ConstantOfShape": _filled,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "IsInf": _is_infinite,
    "IsNaN": lambda x: ~x.equals(x),
    "LogSoftmax": _log_softmax,
    "Max": functools.partial(_extremum, operator.gt),
    "Min": functools.partial(_extremum, operator.lt),
    "Mean": lambda *terms: _sum(*terms) / len(terms),
    "PRelu": _prelu,
    "Sign": lambda x: (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype),
    "Split": _split,
    "Sum": _sum,
}
