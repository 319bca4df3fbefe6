"""Tells the weights that `decay=matrices` decays from biases and the parameters of norms."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.graph.ports import Functions, loop_body
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import Selection
from onnx_autodiff.passes.weights.roles import BIAS, INSTANCE_NORM, KERNEL, NORM, roles_of, uses_of
from onnx_autodiff.training.optimizers.update import Recipe

# These are learned like kernels, but scale entry by entry: PRelu's slopes and an LSTM's peepholes.
_ENTRYWISE = {("PRelu", 1), ("LSTM", 7)}


def undecayed_weights(context: Context, selection: Selection) -> list[ir.Value]:
    optimizer = context.options.optimizer
    if optimizer is None or Recipe.parse(optimizer).settings["decay"] != "matrices":
        return []
    return [w for w in selection.wrt if not is_matrix(w, context.model.functions)]


def is_matrix(weight: ir.Value, functions: Functions) -> bool:
    """Return whether its role is a matrix's. Without a telling role, two axes must be longer than 1."""
    uses = list(uses_of(weight, functions))
    if any((node.op_type, index) in _ENTRYWISE for node, index in uses):
        return False
    # A Scan over stacked layers, or a loop that carries the weight, reads it under another name.
    inside = [
        inner
        for node, index in uses
        if is_op(node, "Loop", "Scan")
        for outer, inner in loop_body(node).entries
        if outer is node.inputs[index]
    ]
    has_two_axes = sum(size != 1 for size in facts_of(weight).shape or ()) > 1
    if _is_embedding(weight):  # Its rows take the role of whatever reads them.
        return has_two_axes
    roles = set().union(*(roles_of(x, functions) for x in (weight, *inside)))
    return KERNEL in roles or (has_two_axes and roles.isdisjoint({BIAS, NORM, INSTANCE_NORM}))


def _is_embedding(weight: ir.Value) -> bool:
    """Whether the data chooses its rows, and not a constant or the counter of a loop over layers."""
    lookups = (operands(node)[1] for node, index in weight.uses() if is_op(node, "Gather") and index == 0)
    return any(facts_of(x).constant is None and not _counts_iterations(x) for x in lookups)


def _counts_iterations(value: ir.Value) -> bool:
    graph = value.graph
    return isinstance(graph, ir.Graph) and "trips" in graph.meta and value is graph.inputs[0]
