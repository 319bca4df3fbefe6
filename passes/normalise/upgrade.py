"""Opset conversion: raises a model to opset 18, so that the rules know only one form of each operator.

A table of adapters on the IR does it. `onnx.version_converter` would need more code around it than the
table has: it copies the weights, drops functions and device configurations, stops at an unknown operator
of the default domain, trusts a stale rank for Softmax, rounds Resize-10 the wrong way and breaks Scan-8.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnx_autodiff.compiler.analysis.diagnostics import explaining_rule_failures
from onnx_autodiff.compiler.errors import AutodiffError, Unsupported
from onnx_autodiff.compiler.graph import graphs
from onnx_autodiff.compiler.graph.op_sets import CHANGED_MEANING, OPSET
from onnx_autodiff.passes.normalise.retired import RETIRED
from onnx_autodiff.passes.normalise.upgrade_operators import ADAPTERS, TYPED_ADAPTERS, Adapters, Edit
from onnx_autodiff.passes.normalise.upgrade_types import proven_types

_IR_VERSION = 8  # The first that has opset 18.


def upgrade(model: ir.Model) -> None:
    """Upgrade in place, to the values that onnxruntime computes for the old model. Names are kept."""
    declared = model.opset_imports.get("", OPSET)
    target = max(declared, OPSET)
    old: list[tuple[ir.Node, int]] = []
    for root in model.graph, *(function.graph for function in model.functions.values()):
        opset = root.opset_imports.get("", declared)
        if opset != target:
            old += [(node, opset) for graph in graphs.nested(root) for node in graph if not node.domain]
        root.opset_imports[""] = target
    model.ir_version = max(model.ir_version, _IR_VERSION)
    if not old:
        return
    for node, opset in old:
        _check_meaning(node, max(opset, OPSET), target)
    names = graphs.Names.of_values(model), graphs.Names.of_nodes(model)
    untyped = ADAPTERS | RETIRED
    for node, opset in _due(old, untyped):
        _adapt(Edit(node, opset, *names), untyped)
    # These come last, because inference proves far more at the new opset.
    if typed := _due(old, TYPED_ADAPTERS):
        types = proven_types(model)
        for node, opset in typed:
            _adapt(Edit(node, opset, *names, *types.get(node.inputs[0], (None, None))), TYPED_ADAPTERS)


def _due(nodes: list[tuple[ir.Node, int]], table: Adapters) -> list[tuple[ir.Node, int]]:
    return [
        (node, opset) for node, opset in nodes if node.op_type in table and opset < table[node.op_type][0]
    ]


def _adapt(edit: Edit, table: Adapters) -> None:
    _, adapter = table[edit.node.op_type]
    try:
        with explaining_rule_failures(edit.node, None):
            adapter(edit)
    except Unsupported as error:
        raise AutodiffError(
            f"Cannot raise {graphs.describe(edit.node)} from opset {edit.opset} to {OPSET}: {error}. "
            "Export the model with a newer opset."
        ) from error


def _check_meaning(node: ir.Node, opset: int, target: int) -> None:
    """Refuse a function's node that means something else under the model's opset than under its own."""
    if opset == target or not onnx.defs.has(node.op_type, opset):
        return
    change = CHANGED_MEANING.get(node.op_type, 0)
    if (opset < change) != (target < change) or not onnx.defs.has(node.op_type, target):
        raise AutodiffError(
            f"The {graphs.describe(node)} is not the same operator at its function's opset as at the "
            f"model's, {target}. Export the model and its functions with one opset."
        )
