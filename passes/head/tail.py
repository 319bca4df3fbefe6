"""The nodes between a model's last linear layer and its outputs, which work for any number of classes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import OWN_PREFIX, describe, is_op
from onnx_autodiff.compiler.graph.op_sets import VIEWS
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of
from onnx_autodiff.passes.base.storage import discard, new_weight
from onnx_autodiff.passes.weights.layers import stored_tensor
from onnx_autodiff.passes.weights.roles import reads_only_shape

_PICKING = ("ArgMax", "ArgMin", "ReduceMax", "TopK")
_ANY_WIDTH = (
    *(
        "Softmax",
        "LogSoftmax",
        "Sigmoid",
        "Tanh",
        "Relu",
        "Softplus",
        "Exp",
        "Log",
        "Clip",
        "Dropout",
        "Cast",
    ),
    *(*VIEWS, "Transpose", "Resize", "Upsample"),
    *("GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool", "ReduceMean", *_PICKING),
)


@dataclass(frozen=True)
class Tail:
    nodes: list[ir.Node]
    # The tensors whose shape may follow the number of classes.
    values: list[ir.Value]


def tail_of(graph: ir.Graph, results: Sequence[ir.Value]) -> Tail | None:
    """Return the nodes after `results`, or None unless they reach an output, and only through such nodes."""
    nodes, values = [], list(results)
    for value in values:
        for node, index in value.uses():
            if reads_only_shape(node, index):
                continue
            if node.graph is not graph or not _takes_any_width(node, index):
                return None
            nodes.append(node)
            values.extend(node.outputs)
    return Tail(nodes, values) if any(value.is_graph_output() for value in values) else None


def _takes_any_width(node: ir.Node, index: int) -> bool:
    if is_op(node, "Add", "Sub", "Mul", "Div"):
        other = stored_tensor(node.inputs[1 - index])
        return other is not None and other.size == 1
    if is_op(node, "QuantizeLinear"):
        codes = node.outputs[0]
        return not codes.is_graph_output() and all(is_op(x, "DequantizeLinear") for x in codes.consumers())
    return index == 0 and is_op(node, *_ANY_WIDTH, "DequantizeLinear")


def _stop_quantizing(node: ir.Node) -> None:
    """The range was measured for the old layer."""
    parameters = node.inputs[1:]
    if is_op(node, "QuantizeLinear"):
        node.outputs[0].type = None
    node.op_type = "Identity"
    node.attributes.clear()
    node.resize_inputs(1)
    for value in parameters:
        discard(value)


def resize_tail(context: Context, layer: ir.Node, tail: Tail, old: int, new: int) -> None:
    """Mend the sizes that the file spells out, now that `layer` has `new` outputs in place of `old`."""
    for node in tail.nodes:
        if is_op(node, "QuantizeLinear", "DequantizeLinear"):
            _stop_quantizing(node)
        elif is_op(node, "Reshape", "Resize"):
            _replace_size(context, node, 1 if is_op(node, "Reshape") else 3, old, new, is_op(layer, "Conv"))
    declared = {x: x.shape for x in [layer.outputs[0], *tail.values]}
    for value in declared:
        value.shape = None
    context.inference.top()
    if unfit := next((node for node in tail.nodes if not _fits(node, new)), None):
        raise AutodiffError(
            f"--new-head {new} does not fit {describe(unfit)}, which relies on the old number of outputs. "
            "Export the model without it."
        )
    for value, shape in declared.items():
        if value.is_graph_output() and shape is not None:
            value.shape = _resized(shape, facts_of(value), old, new)


def _replace_size(context: Context, node: ir.Node, index: int, old: int, new: int, channels: bool) -> bool:
    """Change the class count in a list of sizes: the second entry for channels, or else the last one."""
    sizes = node.inputs[index] if index < len(node.inputs) else None
    source = None if sizes is None else sizes.producer()
    if source is not None and is_op(source, "Concat", "Unsqueeze", "Cast"):
        parts = range(len(source.inputs) if is_op(source, "Concat") else 1)
        is_own = len(source.outputs[0].uses()) == 1
        return is_own and any(_replace_size(context, source, i, old, new, False) for i in reversed(parts))
    if (tensor := stored_tensor(sizes)) is None or not len(matches := np.flatnonzero(tensor.numpy() == old)):
        return False
    entries = tensor.numpy().copy()
    entries.flat[1 if channels and 1 in matches else matches[-1]] = new
    changed = new_weight(context.names.fresh(f"{OWN_PREFIX}head/sizes"), entries, tensor.dtype)
    context.model.graph.register_initializer(changed)
    node.replace_input_with(index, changed)
    discard(sizes)
    return True


def _fits(node: ir.Node, classes: int) -> bool:
    assert node.inputs[0] is not None
    before, after = facts_of(node.inputs[0]), facts_of(node.outputs[0])
    if is_op(node, "TopK"):
        return all(count <= classes for count in _integers(node, "k"))
    if is_op(node, "Squeeze") and before.shape:
        sizes = (before.shape[axis] for axis in _integers(node, "axes"))
        return all(size == 1 for size in sizes if isinstance(size, int))
    if is_op(node, "Reshape") and before.static_shape and after.static_shape:
        return math.prod(before.static_shape) == math.prod(after.static_shape)
    return True


def _integers(node: ir.Node, name: str) -> list[int]:
    """A constant second input, which older opsets have as the attribute `name`."""
    if name in node.attributes:
        return [int(x) for x in np.ravel(node.attributes[name].value)]
    tensor = stored_tensor(node.inputs[1]) if len(node.inputs) > 1 else None
    return [] if tensor is None else [int(x) for x in tensor.numpy().flat]


def _resized(declared: ir.Shape, facts: Facts, old: int, new: int) -> ir.Shape:
    """The file's names for dynamic axes stay."""
    dims = list(declared)
    if facts.shape is None:
        if old in dims:
            dims[len(dims) - 1 - dims[::-1].index(old)] = new
        return ir.Shape(dims)
    if len(dims) != len(facts.shape):
        return ir.Shape([size if isinstance(size, int) else None for size in facts.shape])
    for axis, size in enumerate(facts.shape):
        if isinstance(dims[axis], int) and (isinstance(size, int) or dims[axis] == old):
            dims[axis] = size if isinstance(size, int) else ir.SymbolicDim(None)
    return ir.Shape(dims)
