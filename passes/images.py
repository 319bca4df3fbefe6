"""What the passes that rewrite convolutional layers for the CPU have in common."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.effects import SIDE_EFFECT
from onnx_autodiff.compiler.residuals import SAVING_STRATEGIES
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.job import Job


def is_image(value: ir.Value | None) -> bool:
    """Whether this is float32 with four axes, of which only the first may be dynamic."""
    if value is None:
        return False
    facts = facts_of(value)
    shape = facts.shape or ()
    known = len(shape) == 4 and all(isinstance(size, int) and size > 0 for size in shape[1:])
    return known and facts.dtype == ir.DataType.FLOAT and not facts.containers


class Scope:
    """The part of the top graph that may be rewritten."""

    def __init__(self, job: Job) -> None:
        context, selection, options = job.context, job.selection, job.options
        self._context = context
        # The strategies that recompute promise the forward model as it was.
        allowed = options.tune == "cpu" and (not options.split or options.stitch in SAVING_STRATEGIES)
        graph, stopped = job.model.graph, set(selection.stopped)
        self.active = (
            context.activity.active(graph, selection.wrt, selection.of, stopped) if allowed else set()
        )
        # Every reader of these has to go on reading them.
        self.selected = {*selection.wrt, *selection.of, *stopped}
        self.nodes = list(filter(self._is_free, graph))

    def _is_free(self, node: ir.Node) -> bool:
        ports = (value for value in (*node.inputs, *node.outputs) if value is not None)
        return (
            node.domain == ""
            and not self.active.isdisjoint(node.outputs[:1])
            and is_image(node.outputs[0])
            and node.op_type not in self._context.supplied
            and SIDE_EFFECT not in node.metadata_props
            and not any(entry.sharding_specs for entry in node.device_configurations)
            and not any(value.name in self._context.overrides for value in ports)
        )
