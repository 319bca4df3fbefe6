"""What the passes that rewrite convolutional layers for the CPU have in common."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.effects import SIDE_EFFECT
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.registry import RULES
from onnx_autodiff.compiler.autodiff.residuals import keeps_forward_model
from onnx_autodiff.compiler.graph.graphs import is_op, operator_name
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import Selection


def is_image(value: ir.Value | None) -> bool:
    """Return whether this is float32 with four axes, of which only the first may be dynamic."""
    if value is None:
        return False
    facts = facts_of(value)
    shape = facts.shape or ()
    known = len(shape) == 4 and all(isinstance(size, int) and size > 0 for size in shape[1:])
    return known and facts.dtype == ir.DataType.FLOAT and not facts.containers


def _may_rewrite(context: Context) -> bool:
    options = context.options
    return (
        options.tune == "cpu"
        and options.precision != "float16"
        and not keeps_forward_model(options)
        # A gradient that was supplied for a standard operator would also reach the nodes that are new.
        and all("::" in name for name in context.supplied)
    )


def _under_a_where(graph: ir.Graph) -> set[ir.Node]:
    """Return the elementwise nodes whose infinities a Where may discard.

    It cannot see past a change of layout.
    """
    found: set[ir.Node] = set()
    for node in reversed(graph):
        rule = RULES.get(operator_name(node))
        feeds = any(reader in found for value in node.outputs for reader in value.consumers())
        if is_op(node, "Where") or (feeds and (rule is None or rule.elementwise)):
            found.add(node)
    return found


class Scope:
    """The part of the top graph that may be rewritten."""

    def __init__(self, context: Context, selection: Selection) -> None:
        self._context, graph = context, context.model.graph
        self.active = selection.active(context)
        # Every reader of these has to go on reading them.
        self.selected = set(selection.tensors)
        guarded = _under_a_where(graph)
        self.nodes = (
            [x for x in graph if x not in guarded and self._is_free(x)] if _may_rewrite(context) else []
        )

    def _is_free(self, node: ir.Node) -> bool:
        ports = [value for value in (*node.inputs, *node.outputs) if value is not None]
        return (
            node.domain == ""
            and not self.active.isdisjoint(node.outputs[:1])
            and is_image(node.outputs[0])
            and SIDE_EFFECT not in node.metadata_props
            and not any(entry.sharding_specs for entry in node.device_configurations)
            and not any(value.name in self._context.overrides for value in ports)
            # A quantized layer has to round as it did.
            and not any(is_op(value.producer(), "DequantizeLinear") for value in ports)
        )
