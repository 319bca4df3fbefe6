"""Which operators give probabilities, and what arithmetic makes of them."""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.build.pattern import ops, through
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.graph.op_sets import BROADCASTS, RESHAPES
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.operators import reduced_axes
from onnx_autodiff.compiler.shapes.sizes import product as product_of_sizes
from onnx_autodiff.training.probabilities import written_out
from onnx_autodiff.training.probabilities.analysis import Analysis, rule
from onnx_autodiff.training.probabilities.forms import (
    Probabilities,
    averaged,
    combined,
    given,
    mixture,
    product,
    rounded,
    sigmoid,
    softmax,
)
from onnx_autodiff.training.probabilities.written_out import EPSILON

Found = Probabilities | None


@rule("Softmax", "LogSoftmax")
def _softmax(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    found = softmax(given(operands(node)[0]), [_own_axis(node, y)])
    found = replace(found, origin=node.op_type, is_logarithm=is_op(node, "LogSoftmax"))
    return found if (found.axis or 0) < 0 else replace(found, axis=None, is_normalised=False)


def _own_axis(node: ir.Node, y: ir.Value) -> int:
    """Counted from the end, if the rank is known."""
    axis, rank = node.attributes.get_int("axis", -1), facts_of(y).rank
    return axis % rank - rank if rank else axis


@rule("Sigmoid")
def _sigmoid(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    return sigmoid(given(operands(node)[0]))


@rule("HardSigmoid")
def _hard_sigmoid(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    return rounded(node.op_type, y)


@rule("ai.onnx.ml::LinearClassifier", "ai.onnx.ml::SVMClassifier", "ai.onnx.ml::TreeEnsembleClassifier")
def _classifier(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    transform = node.attributes.get_string("post_transform", "NONE")
    is_categorical = transform.startswith("SOFTMAX") or "prob_a" in node.attributes
    if is_categorical or transform == "LOGISTIC":
        return rounded(node.op_type, y, is_categorical=is_categorical)
    return None


@rule("DequantizeLinear", "com.microsoft::DequantizeLinear")
def _dequantized(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    """The logits are taken straight through the rounding, as the gradient is."""
    codes = node.inputs[0]
    if (x := a.trace.operand(codes, "QuantizeLinear", "com.microsoft::QuantizeLinear")) is not None:
        return a.read(x)
    if source := a.trace.node(codes, "com.microsoft::QLinearSoftmax", "com.microsoft::QLinearSigmoid"):
        found = rounded(source.op_type, y, is_categorical=source.op_type == "QLinearSoftmax")
        return replace(found, least=1 / 512).read_from(y)
    return None


@rule("Log", "Exp")
def _logarithm(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    x = a.read(node.inputs[0])
    if x is None or x.is_partial or x.is_logarithm == is_op(node, "Log"):
        return None
    return replace(x, is_logarithm=not x.is_logarithm)


@rule("Add", "Sub", "Mul", "Div", "Neg", "Reciprocal", "Pow", "Sqrt", "Sum", "Mean")
def _arithmetic(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    if (form := written_out.affine(a.trace, y)).base is not y:
        return _affine(a, y, *form)
    if (fraction := written_out.quotient(a.trace, y)) is not None:
        if (total := written_out.share_of_total(a.trace, *fraction)) is not None:
            return _normalised(a, y, *total)
        if (total := written_out.share_of_norm(a.trace, *fraction)) is not None:
            return _normalised(a, y, *total) if _has_no_negatives(a, total.operand) else None
        return written_out.logistic(a.trace, *fraction)
    if (total := written_out.log_softmax(a.trace, y)) is not None:
        return replace(softmax(given(total.operand), total.axes), origin="LogSoftmax", is_logarithm=True)
    if is_op(node, "Add", "Sum", "Mean") and (parts := a.plain(node.inputs)):
        found = mixture(parts)
        return replace(found, scale=found.scale / len(parts)) if is_op(node, "Mean") else found
    if is_op(node, "Mul"):
        return _product(a, y)
    if is_op(node, "Pow", "Sqrt") and (parts := a.plain(node.inputs[:1])):
        (x,), power = parts, 0.5 if is_op(node, "Sqrt") else a.trace.number(node.inputs[1]) or 0
        if power > 0 and x.scale <= 1:
            return replace(x.with_log(lambda op: x.log(op) * power), scale=x.scale**power)
    return None


def _affine(a: Analysis, y: ir.Value, base: ir.Value, factor: float, offset: float) -> Found:
    if (factor, offset) == (-1, 0) and (z := a.trace.operand(base, "Softplus")) is not None:
        return replace(sigmoid(lambda op: -given(z)(op)), is_logarithm=True)
    if (u := a.trace.operand(base, "Tanh")) is not None:  # tanh(u) = 2 sigmoid(2u) - 1
        x = replace(sigmoid(lambda op: 2 * given(u)(op)), origin="Tanh")
        factor, offset = 2 * factor, offset - factor
    elif a.trace.node(base, "Erf") is not None:
        return rounded("Erf", y) if abs(factor) == offset == 0.5 else None
    elif parts := a.plain([base]):
        x, factor = parts[0], factor * parts[0].scale
    elif (clip := a.trace.node(base, "Clip")) is not None:  # A hard sigmoid, such as relu6(x + 3) / 6.
        ends = sorted(
            math.inf if bound is None else factor * bound + offset for bound in _bounds(a, clip)[1:]
        )
        return rounded("Clip", y) if abs(ends[0]) + abs(ends[1] - 1) < 1e-3 else None
    else:
        return None
    if factor > EPSILON and abs(offset) <= EPSILON:
        return replace(x, scale=factor)
    if factor < -EPSILON and abs(offset + factor) <= EPSILON:
        return replace(x.complement(), scale=-factor)
    is_inside = 0 <= min(offset, offset + factor) <= max(offset, offset + factor) <= 1 + EPSILON
    # Any other line through a sigmoid may be a last layer of one unit, whose result is a logit.
    is_smoothed = x.is_categorical or abs(2 * offset + factor - 1) <= EPSILON
    return replace(x, scale=1).read_from(y) if is_inside and is_smoothed else None


def _product(a: Analysis, y: ir.Value) -> Found:
    for first, second in a.trace.pairs(y, "Mul"):
        if not (parts := a.plain([first])):
            continue
        if other := a.plain([second]):
            return product(parts[0], other[0])
        if _is_mask(a, second):
            return parts[0].read_from(y)
        if (weights := a.trace.constant(second)) is not None and ((weights >= 0) & (weights <= 1)).all():
            return product(parts[0], rounded("Mul", second))
    return None


def _is_mask(a: Analysis, value: ir.Value) -> bool:
    """Whether it is cast from booleans or integers. The trace passes over casts between floats."""
    return a.trace.match(through(ops.Cast(...), *RESHAPES, *BROADCASTS), value) is not None


@rule("MatMul")
def _weighted(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    """A mean of probabilities, with weights that sum to one: a mixture of experts, or attention pooling."""
    # The second is most often a weight, which ends the search.
    if not (parts := a.plain(node.inputs[::-1])) or (parts[1].axis != -1 and parts[0].axis != -2):
        return None
    return replace(product(*parts), is_categorical=True).read_from(y)


@rule("ai.onnx.ml::Normalizer", "LpNormalization")
def _normalizer(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    x = node.inputs[0]
    is_l1 = node.attributes.get_string("norm", "") == "L1" or node.attributes.get_int("p", 2) == 1
    if not is_l1 or not _has_no_negatives(a, x) or facts_of(y).rank is None:
        return None
    return _normalised(a, y, x, [_own_axis(node, y)])


def _has_no_negatives(a: Analysis, x: ir.Value | None) -> bool:
    return bool(a.plain([x]) or a.trace.node(x, "Exp", "Relu", "Softplus", "Abs"))


def _normalised(a: Analysis, y: ir.Value, x: ir.Value | None, axes: list[int]) -> Found:
    """`y` is x / sum(x), which is the softmax of log(x)."""
    if parts := a.plain([x]):
        (before,), found = parts, softmax(parts[0].log, axes)
        return replace(found, origin=before.origin, has_logits=before.has_logits, least=before.least)
    if (logits := a.trace.operand(x, "Exp")) is not None:
        return softmax(given(logits), axes)
    found = rounded("a normalisation", y, is_categorical=True)
    return replace(found, axis=axes[0] if len(axes) == 1 else None)


@rule("Clip", "Max", "Min", "Relu")
def _bounded(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    if is_op(node, "Max", "Min") and (parts := a.plain(node.inputs)):
        found = combined(parts, parts[0].log, parts[0].logit)
        return replace(found, scale=max(part.scale for part in parts)).read_from(y)
    x, low, high = _bounds(a, node)
    if (inner := a.read(x)) is None or inner.is_partial:
        return rounded("Clip", y) if 0 <= (-1 if low is None else low) < (high or math.inf) <= 1 else None
    if low is None or high is None:  # They are computed.
        return inner.read_from(y)
    if inner.is_logarithm:
        low, high = math.exp(min(low, 1)), math.exp(min(high, 1))
    if low <= EPSILON and high >= inner.scale - EPSILON:
        return inner
    return inner.read_from(y) if low < inner.scale and high > 0 else None


def _bounds(a: Analysis, node: ir.Node) -> tuple[ir.Value | None, float | None, float | None]:
    """The tensor and its limits, with None for one that is not a fixed number."""
    x, first, second = [*node.inputs, None, None][:3]
    if is_op(node, "Clip"):
        return (
            x,
            a.trace.number(first) if first else -math.inf,
            a.trace.number(second) if second else math.inf,
        )
    if is_op(node, "Relu"):
        return x, 0, math.inf
    for x, other in a.trace.pairs(node.outputs[0], node.op_type):
        limit = a.trace.number(other)
        if limit is not None and facts_of(x).shape == facts_of(node.outputs[0]).shape:
            return (x, limit, math.inf) if is_op(node, "Max") else (x, -math.inf, limit)
    return None, None, None


@rule("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "GlobalAveragePool")
def _reduced(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    if not (parts := a.plain(node.inputs[:1])) or not (axes := reduced_axes(node)):
        return None
    (x,), keepdims = parts, bool(node.attributes.get_int("keepdims", 1))
    if x.axis is not None:
        shift = 0 if keepdims else sum(axis > x.axis for axis in axes)
        x = replace(x, axis=None if x.axis in axes else x.axis + shift, is_normalised=False)
    if is_op(node, "ReduceMax", "ReduceMin"):  # Both formulas rise with p.
        return x.mapped(lambda z: z.reduce(node.op_type, axes, keepdims))
    if not is_op(node, "ReduceSum"):
        return averaged(x, axes, keepdims)
    count = product_of_sizes((facts_of(operands(node)[0]).shape or ())[axis] for axis in axes)
    if isinstance(count, int) and count:
        return replace(averaged(x, axes, keepdims), scale=x.scale * count)
    return x.read_from(y) if x.is_categorical else None
