"""Avoids forms that onnxruntime's graph optimizer rewrites wrongly."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.passes.base.results import TrainingModel
from onnx_autodiff.passes.optimise.rewriting import rewrite


def pad_all_axes(training: TrainingModel) -> None:
    """When it moves a Transpose through a Pad, it ignores the Pad's `axes`."""
    rewrite(training, _without_axes, "Pad")


def _without_axes(op: Builder, node: ir.Node) -> Expr | None:
    x, pads, value, axes = (None if x is None else op.wrap(x) for x in [*node.inputs, None, None][:4])
    if x is None or pads is None or axes is None or axes.ints is None or x.facts.shape is None:
        return None
    listed, count = [axis % x.rank for axis in axes.ints], len(axes.ints)
    # The other axes read a zero that follows the pads.
    places = [
        listed.index(axis) + side if axis in listed else 2 * count
        for side in (0, count)
        for axis in range(x.rank)
    ]
    if (known := pads.ints) is not None:
        return op.Pad(x, [[*known, 0][i] for i in places], value, **attribute_values(node))
    return op.Pad(x, op.concat([pads, op.pack([0])]).take(places), value, **attribute_values(node))
