"""Replaces one call by its function's body, at any opset, so that its nodes can change for that call."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.effects import SIDE_EFFECT
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.cloning import Cloner
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import describe, release_outputs, remove
from onnx_autodiff.compiler.graph.op_sets import OPSET


def inline_call(context: Context, call: ir.Node, purpose: str) -> None:
    """Inline one call. `purpose` completes "Cannot ..." where the call has to stay."""
    model = context.model
    function = model.functions[call.op_identifier()]
    if reason := _reason_to_stay(context, call, function):
        raise AutodiffError(f"Cannot {purpose} inside {describe(call)}: {reason}.")
    given = dict(itertools.zip_longest(function.inputs, call.inputs))
    defaults = {name: x for name, x in function.attributes.items() if x.value is not None}
    cloner = Cloner(
        outer=lambda value: given.get(value, value),
        rename=lambda name: context.names.fresh(f"{call.name}/{name}"),
        rename_node=lambda name: context.node_names.fresh(f"{call.name}/{name}"),
        attributes=defaults | dict(call.attributes),
    )
    nodes = [cloner.node(node) for node in function]
    for inner, outer in zip(function.outputs, release_outputs(call), strict=False):
        if outer.name:
            name = context.node_names.fresh(f"{call.name}/Identity")
            nodes.append(ir.Node("", "Identity", [cloner.read(inner)], outputs=[outer], name=name))
    call.prepend(nodes)
    remove(call)
    for domain, version in function.opset_imports.items():
        model.opset_imports.setdefault(domain, version)


def can_inline(context: Context, call: ir.Node) -> bool:
    return _reason_to_stay(context, call, context.model.functions[call.op_identifier()]) is None


def _reason_to_stay(context: Context, call: ir.Node, function: ir.Function) -> str | None:
    if context.is_sealed(call) or context.source_name(call) in {*context.options.gradient, *context.supplied}:
        return "its gradient is supplied for the function as a whole"
    if SIDE_EFFECT in call.metadata_props or SIDE_EFFECT in function.metadata_props:
        return "it has a side effect"
    outer = context.model.opset_imports[""]
    if min(function.opset_imports.get("", outer), OPSET) != min(outer, OPSET):
        return "its function has another opset than the model; export them with one"
    return None
