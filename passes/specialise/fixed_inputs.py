"""Uses what a job always feeds: an empty cache, and a `use_cache_branch` that is false."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import INT32, Builder
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.graphs import is_op, operator_name

GROUPED_ATTENTION = "com.microsoft::GroupQueryAttention"
_PAST, _LONGEST = (3, 4), 6


def fix_inputs(context: Context) -> None:
    """The inputs stay in the interface. The facts need not be inferred yet."""
    graph, feeding = context.model.graph, context.options.feeding
    if feeding is None:
        return
    false, empty = ({x for x in graph.inputs if x.name in names} for names in (feeding.false, feeding.empty))
    for node in [x for x in graph if is_op(x, "If") and x.inputs[0] in false]:
        op = Builder(context, prefix="first_pass")
        substitute(op, node, op.inline(node.attributes["else_branch"].as_graph(), {}))
    for node in graph:
        if operator_name(node) == GROUPED_ATTENTION and empty.issuperset(node.inputs[i] for i in _PAST):
            _without_past(Builder(context, prefix=str(node.name)), node)


def _without_past(op: Builder, node: ir.Node) -> None:
    """The queries are then all the positions that there are."""
    query, is_read = node.inputs[0], any(x.uses() for x in node.outputs[1:])
    assert query is not None
    if is_read and node.attributes.get_int("sliding_window_cache", 0) != 0:
        return
    node.attributes.pop("sliding_window_cache", None)
    for index in _PAST:
        node.replace_input_with(index, None)
    node.replace_input_with(_LONGEST, op.Cast(op.Shape(op.wrap(query)).take(1), to=INT32).value)
    node.prepend(op.release())
