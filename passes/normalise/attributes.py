"""Turns the weights that ai.onnx.ml operators keep in attributes into tensors, and writes them back."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.diagnostics import explaining_rule_failures
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import FLOAT, Builder
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph.graphs import Names, operator_name, remove_all
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Facts
from onnx_autodiff.passes.base.storage import new_weight, values_of
from onnx_autodiff.rules.ml.linear_models import ESTIMATORS

AttributeWeights = Mapping[ir.Node, Mapping[str, ir.Value]]


def attribute_weights(model: ir.Model) -> AttributeWeights:
    """Return a tensor named NODE.ATTRIBUTE for each such weight outside functions.

    The model does not change.
    """
    nodes = [node for node in model.graph.all_nodes() if operator_name(node) in ESTIMATORS]
    names, found = Names.of_values(model) if nodes else Names(), {}
    for node in nodes:
        # What is wrong with a node is said if a gradient reaches it.
        with contextlib.suppress(Unsupported), explaining_rule_failures(node, model.opset_imports):
            found[node] = {
                attribute: new_weight(names.fresh(f"{node.name}.{attribute}"), values, FLOAT)
                for attribute, values in ESTIMATORS[operator_name(node)].weights(node).items()
            }
    return found


def lift_attributes(model: ir.Model, options: Options) -> None:
    """Replace each such operator by standard ones that read its weights from initializers."""
    found = attribute_weights(model)
    if not found:
        return
    context = Context(model, options)
    for node, weights in found.items():
        if operator_name(node) not in options.gradient:
            _lift(Builder(context, prefix=node.name or node.op_type), node, weights)


def _lift(op: Builder, node: ir.Node, weights: Mapping[str, ir.Value]) -> None:
    tensors = {name: op.known_as(op.wrap(x), Facts(FLOAT, values_of(x).shape)) for name, x in weights.items()}
    assert node.inputs[0] is not None
    try:
        with explaining_rule_failures(node, op.context.model.opset_imports):
            outputs = ESTIMATORS[operator_name(node)].outputs(op, node, op.wrap(node.inputs[0]), tensors)
    except Unsupported:
        remove_all(op.graph, list(op.graph))
        return
    if node.attributes.get_floats("prob_a") and "support_vectors" in weights:
        node.outputs[1].meta["probabilities"] = True  # The loss cannot see that in a Loop.
    substitute(op, node, outputs)
    for weight in weights.values():
        op.context.model.graph.register_initializer(weight)


def store_attributes(found: AttributeWeights) -> None:
    """Put the values that these tensors have now into the attributes that they stand for."""
    for node, weights in found.items():
        for attribute, weight in weights.items():
            node.attributes[attribute] = ir.AttrFloat32s(attribute, values_of(weight).ravel().tolist())
