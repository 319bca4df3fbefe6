"""Adds (x A) B to a layer's result, with operators that mean the same at every opset."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import INT64, Builder, Expr
from onnx_autodiff.compiler.graph.graphs import rewire
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.passes.weights.layers import Cut, Layer, stored_tensor

# Where an operator has the scale and zero point of its operand, and those of its result.
_CODED_OPERAND = {
    "QLinearMatMul": (1, 2),
    "QLinearConv": (1, 2),
    "QGemm": (1, 2),
    "MatMulIntegerToFloat": (2, 4),
}
_CODED_RESULT = {"QLinearMatMul": (6, 7), "QLinearConv": (6, 7), "QGemm": (7, 8)}


def add_side_branch(
    context: Context, layer: Layer, factors: tuple[ir.Value, ir.Value], scale: float, backwards: bool
) -> None:
    """With `backwards`, the layer applies the transpose of the matrix that the factors were made for."""
    op, dtype, last = Builder(context, prefix=f"{layer.node.name}/lora"), layer.route.dtype, layer.last
    a, b = (op.wrap(x) if x.dtype == dtype else op.wrap(x).cast(dtype) for x in factors)
    for cut in layer.route.cuts:
        # The axis of the stored matrix that A's rows follow. B's columns follow the other.
        inputs = int(layer.outputs_first != backwards)
        a, b = _part(a, 0, cut, inputs), _part(b, 1, cut, 1 - inputs)
    gain = op.constant(scale * layer.node.attributes.get_float("alpha", 1.0), dtype)
    x = _real_operand(op, layer)
    if layer.is_conv:
        side = op.Conv(op.Conv(x, a, **attribute_values(layer.node)) * gain, b, group=layer.groups)
    else:
        side = _product(layer, x, a, b, gain, backwards)

    coding, result = _coding(op, layer.node, _CODED_RESULT), last.outputs[0]
    base = op.wrap(ir.Value(name=context.names.fresh(f"{result.name}/base")))
    total = op.QuantizeLinear(op.DequantizeLinear(base, *coding) + side, *coding) if coding else base + side
    rewire(last, last.inputs, [base.value]).append(op.release())
    producer = total.value.producer()
    assert producer is not None
    rewire(producer, producer.inputs, [result])


def has_folded_relu(layer: Layer) -> bool:
    """Return whether its result is coded from 0 up. A side branch then comes after that clipping."""
    position = _CODED_RESULT.get(layer.node.op_type, (0, -1))[1]
    zero = stored_tensor(dict(enumerate(layer.node.inputs)).get(position))
    return zero is not None and bool(np.all(zero.numpy() == zero.dtype.min))


def _part(factor: Expr, axis: int, cut: Cut, stored_axis: int) -> Expr:
    """Cut a factor along `axis` as the weight is cut along `stored_axis`."""
    if stored_axis not in cut.axes:
        return factor
    op, node, entry = factor.op, cut.node, cut.axes.index(stored_axis)
    settings, given = attribute_values(node), [None if x is None else op.wrap(x) for x in node.inputs[1:]]
    if isinstance(cut.part, ir.Value):
        return op.SequenceAt(op.SplitToSequence(factor, *given, axis=axis), op.wrap(cut.part))
    if node.op_type == "Split":
        return op.multi("Split", len(node.outputs), factor, *given, **settings | {"axis": axis})[cut.part]
    if not given:
        return op.Slice(factor, axes=[axis], **{name: [settings[name][entry]] for name in ("starts", "ends")})
    bounds = dict(zip(("starts", "ends", "axes", "steps"), given, strict=False))
    own = {name: op.Cast(x.take([entry]), to=INT64) for name, x in bounds.items() if x is not None}
    return op.Slice(factor, own["starts"], own["ends"], op.constant([axis]), own.get("steps"))


def _product(layer: Layer, x: Expr, a: Expr, b: Expr, gain: Expr, backwards: bool) -> Expr:
    op, on_the_left = x.op, layer.index == 0
    if layer.setting("transB" if on_the_left else "transA"):
        x = op.Transpose(x, perm=[1, 0])
    first, second = (b, a) if backwards else (a, b)
    if backwards != on_the_left:
        first, second = (op.Transpose(factor, perm=[1, 0]) for factor in (first, second))
    return second @ ((first @ x) * gain) if on_the_left else ((x @ first) * gain) @ second


def _real_operand(op: Builder, layer: Layer) -> Expr:
    x, coding = op.wrap(layer.operand), _coding(op, layer.node, _CODED_OPERAND)
    return op.DequantizeLinear(x, *coding) if coding and layer.operand is layer.node.inputs[0] else x


def _coding(op: Builder, node: ir.Node, positions: dict[str, tuple[int, int]]) -> list[Expr]:
    given = dict(enumerate(node.inputs))
    return [op.wrap(x) for index in positions.get(node.op_type, ()) if (x := given.get(index)) is not None]
