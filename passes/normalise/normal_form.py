"""The normal form: opset 18 or later, bound attributes, and every weight an initializer of the top graph."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import Names, defined, nested, prepend, release_outputs, remove
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.inference import constant_tensor
from onnx_autodiff.passes.normalise.attributes import lift_attributes
from onnx_autodiff.passes.normalise.binding import bind_attributes
from onnx_autodiff.passes.normalise.upgrade import upgrade
from onnx_autodiff.passes.weights.trainable import constants_that_are_weights

_FIRST_IR_WITH_OPSET_18 = 8


def to_normal_form(model: ir.Model, options: Options) -> None:
    # A model with operators of other domains alone may not import the standard one.
    model.opset_imports.setdefault("", 18)
    bind_attributes(model)
    upgrade(model)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OPSET_18)
    gather_weights(model)
    lift_attributes(model, options)
    for function in model.functions.values():
        for graph in nested(function.graph):
            initializers_to_constants(graph)


def gather_weights(model: ir.Model) -> None:
    """Make every weight an initializer of the top graph."""
    for node in constants_that_are_weights(model):
        constant_to_initializer(node)
    _hoist_initializers(model)


def constant_to_initializer(node: ir.Node) -> None:
    graph, tensor = node.graph, constant_tensor(node)
    assert graph is not None
    assert tensor is not None
    (value,) = release_outputs(node)
    remove(node)
    value.const_value, value.dtype, value.shape = tensor, tensor.dtype, ir.Shape(tensor.shape.numpy())
    graph.register_initializer(value)


def _hoist_initializers(model: ir.Model) -> None:
    """Move the initializers of branches and loop bodies to the top graph, where they can be trained."""
    top, *inner = nested(model.graph)
    names = Names.of_values(model)
    owners = Counter(value.name for graph in inner for value in defined(graph))
    for graph in inner:
        for value in _release_initializers(graph):
            # Sibling graphs may use one name for different things.
            if owners[value.name] > 1:
                value.name = names.fresh(value.name or "")
            if value.is_graph_output():
                copy = ir.Value(name=names.fresh(value.name or ""), type=value.type, shape=value.shape)
                graph.append(ir.Node("", "Identity", [value], outputs=[copy]))
                graph.outputs[:] = [copy if output is value else output for output in graph.outputs]
            top.register_initializer(value)


def initializers_to_constants(graph: ir.Graph) -> None:
    """Turn initializers into Constant nodes, in a graph that has nowhere to hoist them to."""
    for value in _release_initializers(graph):
        assert value.const_value is not None
        node = ir.Node("", "Constant", [], [ir.AttrTensor("value", value.const_value)], outputs=[value])
        prepend(graph, [node])


def _release_initializers(graph: ir.Graph) -> list[ir.Value]:
    names = [name for name, value in graph.initializers.items() if not value.is_graph_input()]
    return [graph.initializers.pop(name) for name in names]
