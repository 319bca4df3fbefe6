"""Moves a frozen BatchNormalization into the Conv before it, where the kernel is smaller than the output.

Nodes scale the kernel at each step, so that every weight stays what it was and keeps its own gradient.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.passes.base.results import Selection
from onnx_autodiff.passes.conv_layout.image_matrix import likely
from onnx_autodiff.passes.conv_layout.scope import Scope
from onnx_autodiff.rules.nn.batch_norm import frozen_coefficients, is_frozen

# A smaller output stays in the cache, where a pass over it costs no more than the extra nodes.
_FEWEST_ENTRIES = 2**14


def fold_norms(context: Context, selection: Selection) -> None:
    scope = Scope(context, selection)
    free = set(scope.nodes)
    for norm in scope.nodes:
        conv = norm.inputs[0].producer() if is_frozen(norm) and norm.inputs[0] is not None else None
        if conv is not None and conv in free and is_op(conv, "Conv") and _pays(scope, conv, norm):
            _fold(Builder(context), conv, norm)
    context.forget_analyses()


def _pays(scope: Scope, conv: ir.Node, norm: ir.Node) -> bool:
    w, y = conv.inputs[1], conv.outputs[0]
    if w is None or w not in scope.active or (kernel := facts_of(w).static_shape) is None:
        return False
    batch, *example = facts_of(y).shape or ()
    entries = likely(batch) * math.prod(size for size in example if isinstance(size, int))
    return (
        len(y.uses()) == 1
        and not (y in scope.selected or y.is_graph_output())
        and conv.device_configurations == norm.device_configurations
        and entries >= max(math.prod(kernel), _FEWEST_ENTRIES)
    )


def _fold(op: Builder, conv: ir.Node, norm: ir.Node) -> None:
    x, w, *bias = (op.wrap(value) for value in conv.inputs if value is not None)
    with op.serving(conv.name or "Conv") as emitted:
        gain, offset = frozen_coefficients(op, norm)
        offset = offset + bias[0] * gain if bias else offset
        y = op.Conv(x, w * gain.unsqueeze([1, 2, 3]), offset, **attribute_values(conv))
        substitute(op, norm, [y])
    placement.inherit(emitted, conv, {})
