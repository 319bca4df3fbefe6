"""Reads and writes the values of weights, and remembers where a file kept them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.in_place import StoredTensor
from onnx_autodiff.compiler.graph.graphs import is_op, nested, remove
from onnx_autodiff.compiler.shapes.facts import Array


def values_of(weight: ir.Value) -> Array:
    tensor = weight.const_value
    assert tensor is not None
    if isinstance(tensor, StoredTensor) or not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    values = tensor.numpy().copy()
    tensor.release()  # Or each would keep a file descriptor open.
    return values


def set_values(weight: ir.Value, values: Array) -> None:
    """Give a weight new values. It keeps its type, and takes the shape of `values`."""
    assert weight.dtype is not None
    with np.errstate(over="ignore"):
        stored = np.asarray(values, weight.dtype.numpy(), order="C")
    # A mask may hold infinities, and keeps them.
    if not np.isfinite(stored).all() and not np.array_equal(stored, values):
        raise AutodiffError(f"The new values of '{weight.name}' do not fit {weight.dtype.name.lower()}.")
    if weight.const_value is None or tuple(weight.const_value.shape.numpy()) != stored.shape:
        weight.shape = ir.Shape(stored.shape)
    weight.const_value = ir.Tensor(stored, weight.dtype, name=weight.name)


def add_on_demand(weight: ir.Value, change: Callable[[], Array]) -> None:
    """Add `change()` to a weight whenever it is read, so that a model is never in memory as a whole."""
    before = ir.Value(name=weight.name, type=weight.type, const_value=weight.const_value)
    assert before.const_value is not None
    dtype, shape = before.const_value.dtype, ir.Shape(before.const_value.shape.numpy())

    def changed() -> ir.TensorProtocol:
        tensor = new_weight(str(before.name), values_of(before) + change(), dtype).const_value
        assert tensor is not None
        return tensor

    weight.const_value = ir.LazyTensor(changed, dtype, shape, name=weight.name)


def new_weight(name: str, values: Array, dtype: ir.DataType) -> ir.Value:
    weight = ir.Value(name=name, type=ir.TensorType(dtype))
    set_values(weight, values)
    return weight


def discard(value: ir.Value | None) -> None:
    """Remove what produces `value`, and so on backwards, as far as nothing else needs it."""
    if value is None or value.uses() or value.is_graph_output():
        return
    graph, node = value.graph, value.producer()
    if value.is_initializer() and isinstance(graph, ir.Graph):
        if value.is_graph_input():
            graph.inputs.remove(value)
        del graph.initializers[value.name or ""]
    elif node is not None and not any(x.uses() or x.is_graph_output() for x in node.outputs):
        inputs = node.inputs
        remove(node)
        for read in inputs:
            discard(read)


class ConstantLocations:
    """Where a model has its constants before they are gathered in the top graph."""

    def __init__(self, model: ir.Model) -> None:
        self._top, self._inputs = model.graph, list(model.graph.inputs)
        self._orders = {graph: [node.name for node in graph] for graph in nested(model.graph)}
        self._initializers = {x: graph for graph in self._orders for x in graph.initializers.values()}
        self._constants = {
            node.outputs[0]: (graph, node)
            for graph in self._orders
            for node in graph
            if is_op(node, "Constant")
        }

    def restore(self) -> None:
        """Put each one back, with the values that it has now."""
        top = self._top
        positions = {x: i for i, x in enumerate(self._initializers)}
        held = sorted(top.initializers.values(), key=lambda x: positions.get(x, len(positions)))
        top.initializers.clear()
        for value in held:
            owner, node = self._constants.get(value) or (self._initializers.get(value, top), None)
            # --tie may have given it readers in other graphs.
            if owner is not top and not {x.graph for x in value.consumers()}.issubset(nested(owner)):
                owner = top
            if node is None:
                owner.register_initializer(value)
            else:
                self._restore_constant(owner, node, value)
        inputs = [x for x in self._inputs if x.is_graph_input() or x.is_initializer()]
        top.inputs[:] = list(dict.fromkeys([*inputs, *top.inputs]))

    def _restore_constant(self, graph: ir.Graph, old: ir.Node, value: ir.Value) -> None:
        assert value.const_value is not None
        held, value.const_value = [ir.AttrTensor("value", value.const_value)], None
        node = ir.Node("", "Constant", [], held, outputs=[value], name=old.name, doc_string=old.doc_string)
        node.metadata_props.update(old.metadata_props)
        order = self._orders[graph]
        earlier = set(order[: order.index(old.name)] if old.name in order else ())
        if successor := next((x for x in graph if x.name not in earlier), None):
            successor.prepend(node)
        else:
            graph.append(node)
