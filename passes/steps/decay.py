"""Tells the weights that `decay=matrices` decays from biases and the parameters of norms."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.graphs import is_op
from onnx_autodiff.compiler.ports import Functions
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.choosing.roles import BIAS, INSTANCE_NORM, KERNEL, NORM, places_of, roles_of

# These are learned like kernels, but scale entry by entry: PRelu's slopes and an LSTM's peepholes.
_ENTRYWISE = {("PRelu", 1), ("LSTM", 7)}


def is_matrix(weight: ir.Value, functions: Functions) -> bool:
    """By the weight's role, whatever its shape. Without a telling role, two axes must be longer than 1."""
    if any((node.op_type, index) in _ENTRYWISE for node, index in places_of(weight, functions)):
        return False
    has_two_axes = sum(size != 1 for size in facts_of(weight).shape or ()) > 1
    if _is_embedding(weight):  # Its rows take the role of whatever reads them.
        return has_two_axes
    roles = roles_of(weight, functions)
    return KERNEL in roles or (has_two_axes and roles.isdisjoint({BIAS, NORM, INSTANCE_NORM}))


def _is_embedding(weight: ir.Value) -> bool:
    """Whether the data chooses its rows."""
    lookups = (node.inputs[1] for node, index in weight.uses() if is_op(node, "Gather") and index == 0)
    return any(x is not None and facts_of(x).constant is None for x in lookups)
