"""Finds a model's last linear layer, and replaces it by a fresh one of another size, at any opset."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.graph.graphs import is_op, rewire
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.base.inlining import inline_call
from onnx_autodiff.passes.base.storage import discard, new_weight
from onnx_autodiff.passes.head.tail import Tail, resize_tail, tail_of
from onnx_autodiff.passes.weights.aliases import name_for_input
from onnx_autodiff.passes.weights.layers import Layer, layers_of, stored_source, stored_tensor
from onnx_autodiff.training.lora import initial_values

_REPLACEABLE = ("MatMul", "Gemm", "Conv", "MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul")


@dataclass(frozen=True)
class LastLayer:
    weight: ir.Value
    layer: Layer
    # The Add of a bias that follows the layer, and the input that takes the bias.
    addition: tuple[ir.Node, int] | None
    tail: Tail


def replace_layer(context: Context, head: LastLayer, classes: int) -> list[ir.Value]:
    """Return the weights of the layer that takes the place of `head`."""
    layer, (inputs, old_classes) = head.layer, head.layer.sizes
    stem = name_for_input(layer.node, 1) or "head.weight"
    node = layer.node if is_op(layer.node, "MatMul", "Gemm", "Conv") else _as_float_layer(layer)
    # A weight that comes through a Transpose is wired straight in.
    is_transposed = node.op_type == "Conv" or bool(node.attributes.get_int("transB", 0))
    shape = (classes, inputs, *layer.window) if is_transposed else (inputs, classes)
    values = initial_values("head", shape, inputs)
    weights = [_put(context, (node, 1), head.weight, stem, values, layer.route.dtype)]
    own_bias = [(node, 2)] if len(node.inputs) > 2 and node.inputs[2] is not None else []
    for reader, index in own_bias + ([head.addition] if head.addition else []):
        old = stored_source(reader.inputs[index])
        assert old is not None
        spatial = len(layer.window) if is_op(reader, "Add") else 0
        zeros = np.zeros((classes, *[1] * spatial))
        name = stem.removesuffix("weight") + "bias"
        weights.append(_put(context, (reader, index), old, name, zeros, layer.route.dtype))
    resize_tail(context, node, head.tail, old_classes, classes)
    return weights


def last_layers(model: ir.Model, graph: ir.Graph) -> list[LastLayer]:
    """Return the linear layers whose results are outputs of `graph`. The weights must be gathered."""
    layers = ((x, layer) for x, layer in _layers(model) if layer.node.graph is graph)
    return [last for weight, layer in layers if (last := _as_last(graph, weight, layer))]


def inline_last_calls(context: Context) -> None:
    """Bring each last layer that lies in a function into the top graph."""
    model = context.model
    while calls := _last_calls(model, (x.route.calls[0] for _, x in _layers(model) if x.route.calls)):
        inline_call(context, calls[0], "replace the last layer")


def _layers(model: ir.Model) -> list[tuple[ir.Value, Layer]]:
    return [(x, layer) for x in model.graph.initializers.values() for layer in layers_of(x, model.functions)]


def _last_calls(model: ir.Model, calls: Iterable[ir.Node]) -> list[ir.Node]:
    return [call for call in calls if call.graph is model.graph and tail_of(model.graph, call.outputs[:1])]


def _as_last(graph: ir.Graph, weight: ir.Value, layer: Layer) -> LastLayer | None:
    node = layer.node
    is_plain = (
        layer.index == 1 and math.prod(layer.window) == 1 and layer.groups == 1 and not layer.route.cuts
    )
    if node.op_type not in _REPLACEABLE or not is_plain:
        return None
    # What a Gemm adds may be another layer's result.
    if is_op(node, "Gemm") and any(x and stored_tensor(stored_source(x)) is None for x in node.inputs[2:]):
        return None
    result, addition = layer.last.outputs[0], None
    if len(result.uses()) == 1 and not result.is_graph_output():
        ((reader, index),) = result.uses()
        if is_op(reader, "Add") and _is_bias(stored_source(reader.inputs[1 - index]), layer):
            result, addition = reader.outputs[0], (reader, 1 - index)
    tail = tail_of(graph, [result])
    return None if tail is None else LastLayer(weight, layer, addition, tail)


def _is_bias(value: ir.Value | None, layer: Layer) -> bool:
    tensor = stored_tensor(value)
    return tensor is not None and tensor.size == layer.sizes[1]


def _as_float_layer(layer: Layer) -> ir.Node:
    """Turn a quantized layer into a MatMul that still reads the quantized weight."""
    last, unused = layer.last, layer.last.inputs
    node = rewire(last, [layer.operand, layer.node.inputs[1]], last.outputs)
    node.domain, node.op_type = "", "MatMul"
    node.attributes.clear()
    for value in unused:
        discard(value)
    return node


def _put(
    context: Context,
    use: tuple[ir.Node, int],
    old: ir.Value,
    spare_name: str,
    values: Array,
    dtype: ir.DataType,
) -> ir.Value:
    """Feed a new weight to `use`. It takes the name of `old`, unless something else reads that."""
    graph, (node, index) = context.model.graph, use
    read, was_input = node.inputs[index], old.is_graph_input()
    node.replace_input_with(index, None)
    discard(read)
    is_free = old.graph is None and old.dtype is not None and old.dtype.is_floating_point()
    weight = new_weight((is_free and old.name) or context.names.fresh(spare_name), values, dtype)
    graph.register_initializer(weight)
    if is_free and was_input:
        graph.inputs.append(weight)
    node.replace_input_with(index, weight)
    return weight
