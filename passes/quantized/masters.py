"""Quantization-aware training: `--quantized train` computes each integer weight from a float master copy.

A master takes its weight's name. Its scales follow its range, so the forward pass is always that of the file
that `store_masters` would write. The fixed ranges of activations get a learned gain, or they would saturate.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.quantized import CODES
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import OWN_PREFIX, prepend, redirect
from onnx_autodiff.compiler.shapes.facts import Array, of_tensor, record
from onnx_autodiff.passes.base.storage import new_weight, set_values, values_of
from onnx_autodiff.passes.quantized.weights import IntegerWeight, integer_weights

GAIN = ".log_gain"


def attach_masters(context: Context) -> list[ir.Value]:
    """Return the masters and the gains."""
    if context.options.quantized != "train":
        return []
    graph, found = context.model.graph, integer_weights(context.model)
    weights = [x for x in found.values() if x is not None]
    if not weights:
        raise AutodiffError(
            "--quantized train finds no integer weight that it can train. Leave it out, or adapt with --lora."
        )
    for codes in (codes for codes, weight in found.items() if weight is None):
        context.warn("Frozen, because their layout is not known or other operators share them", codes)
    for value in graph.initializers.values():
        assert value.const_value is not None
        record(value, of_tensor(value.const_value))
    op, starts = Builder(context, prefix="quantized"), [x.dequantized() for x in weights]
    gains = {
        x: new_weight(f"{x.name}{GAIN}", np.zeros(()), FLOAT) for x in _activation_scales(graph, weights)
    }
    scales = {x: _fixed(op, values_of(x)) * op.Exp(_registered(op, gain)) for x, gain in gains.items()}
    masters = [
        _fake_quantize(op, weight, start, scales) for weight, start in zip(weights, starts, strict=True)
    ]
    for stored, computed in scales.items():
        assert stored.dtype is not None
        redirect(stored, computed.reshape(list(values_of(stored).shape)).cast(stored.dtype).value)
    prepend(graph, op.release())
    for master, weight in zip(masters, weights, strict=True):
        name = str(weight.codes.name)
        _drop(graph, weight.codes)
        master.name = name
        graph.register_initializer(master)
    for stored in scales:
        _drop(graph, stored)
    for gain in gains.values():
        graph.register_initializer(gain)
    return [*masters, *gains.values()]


def store_masters(model: ir.Model, state: Mapping[str, Array]) -> set[str]:
    """Round the masters in `state` into `model`, apply its gains, and return the names that were used."""
    stored = model.graph.initializers
    gains = {name: stored[name.removesuffix(GAIN)] for name in state if name.removesuffix(GAIN) in stored}
    gains = {name: scale for name, scale in gains.items() if name.endswith(GAIN)}
    masters = {
        name
        for name, x in stored.items()
        if name in state and x.dtype and x.dtype.is_integer() and np.asarray(state[name]).dtype.kind == "f"
    }
    weights = [x for x in integer_weights(model).values() if x] if masters or gains else []
    masters &= {str(x.codes.name) for x in weights}
    # A frozen bias keeps its real value when its layer's scales change.
    values = {x: state[str(x.codes.name)] for x in weights if x.codes.name in masters}
    values |= {x: x.dequantized() for x in weights if x.factors and x not in values}
    for name, scale in gains.items():
        set_values(scale, values_of(scale) * np.exp(_finite(name, state[name], ())))
    for weight in filter(values.__contains__, weights):
        weight.store(_finite(str(weight.codes.name), values[weight], weight.shape))
    return masters | set(gains)


def _fake_quantize(
    op: Builder, weight: IntegerWeight, start: Array, scales: dict[ir.Value, Expr]
) -> ir.Value:
    """Feed the weight's readers from a new master, and return that. `scales` gains its computed scale."""
    master = new_weight(op.context.names.fresh(f"{weight.codes.name}/master"), start, FLOAT)
    real, (low, high) = _registered(op, master).reshape(weight.grouped), weight.limits
    if weight.factors:
        first, second = (
            (scales[x] if x in scales else _fixed(op, values_of(x))).reshape([-1]) for x in weight.factors
        )
        scale = first * second
    elif weight.is_refitted:
        sign, up, down, least = (_fixed(op, x) for x in weight.range())
        largest, smallest = (real.reduce(name, weight.axes, True) for name in ("ReduceMax", "ReduceMin"))
        scale = sign * op.Max(largest * up, smallest * down, least)
    else:
        scale = _fixed(op, weight.scales())
    if weight.scale is not None and (weight.factors or weight.is_refitted):
        assert weight.scale.dtype is not None
        scales[weight.scale] = scale = scale.cast(weight.scale.dtype).cast(FLOAT)
    zeros = _fixed(op, weight.zeros)
    steps, dtype = (real / scale + zeros).reshape(weight.shape), weight.codes.dtype
    assert dtype is not None
    if dtype == ir.DataType.INT32:  # No operator quantizes to it, and a Cast rounds towards zero.
        codes = (steps + op.where(steps < 0, op.constant(-0.5), 0.5)).cast(dtype)
        codes.value.metadata_props[CODES] = "true"
    else:
        within = op.Clip(steps, low - 0.49, high + 0.49) if weight.bits < dtype.bitwidth else steps
        codes = op.QuantizeLinear(within, 1.0, op.constant(0, dtype))
    if weight.packed is None:
        redirect(weight.codes, codes.value)
    else:
        _multiply_unpacked(
            weight, ((codes.cast(FLOAT).reshape(weight.grouped) - zeros) * scale).reshape(weight.shape)
        )
    return master


def _multiply_unpacked(weight: IntegerWeight, matrix: Expr) -> None:
    """No gradient passes through packing, so each MatMulNBits becomes a MatMul."""
    assert weight.packed is not None
    assert weight.scale is not None
    assert weight.scale.dtype is not None
    columns = weight.packed.attributes.get_int("K", 0)
    if columns != weight.shape[1]:
        matrix = matrix.slice(1, 0, columns)
    transposed = matrix.cast(weight.scale.dtype).mT
    for node in weight.codes.consumers():
        op, given = Builder(matrix.op.context, prefix=str(node.name)), dict(enumerate(node.inputs))
        x, *bias = (op.wrap(value) for value in (given[0], given.get(5)) if value is not None)
        product = op.MatMul(x, transposed)
        substitute(op, node, [product + bias[0] if bias else product])


def _activation_scales(graph: ir.Graph, weights: list[IntegerWeight]) -> list[ir.Value]:
    """Those of quantized inputs and outputs are part of the interface, so then all stay."""
    ports = [x.dtype for x in (*graph.inputs, *graph.outputs) if not x.is_initializer()]
    if ir.DataType.UINT8 in ports or ir.DataType.INT8 in ports:
        return []
    of_weights = {x.scale for x in weights}
    return [
        x
        for x in graph.initializers.values()
        if x not in of_weights and x.dtype == FLOAT and x.const_value is not None and x.const_value.size == 1
        if len(x.uses()) > 1 and all(_takes_scale(node, index) for node, index in x.uses())
    ]


def _takes_scale(node: ir.Node, index: int) -> bool:
    """Whether that float input is the scale of a tensor that is computed."""
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return index == 1 and (x := node.inputs[0]) is not None and not x.is_initializer()
    return node.op_type.startswith("QLinear") or node.op_type == "QGemm"


def _registered(op: Builder, weight: ir.Value) -> Expr:
    assert weight.const_value is not None
    record(weight, of_tensor(weight.const_value).without_data())
    return op.wrap(weight)


def _fixed(op: Builder, values: Array) -> Expr:
    """A constant of any size."""
    tensor = ir.tensor(np.ascontiguousarray(values, np.float32).reshape(np.shape(values)))
    output = ir.Value(name=op.context.names.fresh(f"{OWN_PREFIX}quantized/constant"))
    node = ir.Node("", "Constant", [], [ir.AttrTensor("value", tensor)], outputs=[output])
    return op.append(node, [of_tensor(tensor)])[0]


def _drop(graph: ir.Graph, value: ir.Value) -> None:
    if value.is_graph_input():
        graph.inputs.remove(value)
    del graph.initializers[str(value.name)]


def _finite(name: str, values: Array, shape: tuple[int, ...]) -> Array:
    if np.shape(values) != shape:
        raise AutodiffError(
            f"'{name}' has the shape {list(np.shape(values))} in the state, but {list(shape)} in the model. "
            "Give the model that it was trained from."
        )
    if not np.isfinite(values).all():
        raise AutodiffError(
            f"'{name}' holds NaN or infinity in the state. Export an earlier one, or train at a lower rate."
        )
    return np.asarray(values, np.float32)
