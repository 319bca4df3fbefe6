"""Tells the weights worth training from the other constants, as far as the file shows."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.shapes.facts import facts_of


def constants_that_are_weights(model: ir.Model) -> list[ir.Node]:
    """The Constant nodes, outside functions, that feed a weight's place. Shapes are not known yet."""
    return []


def classify_weights(model: ir.Model) -> dict[ir.Value, str | None]:
    """Each float initializer in file order, with the reason not to train it, or None."""
    floats = [x for x in model.graph.initializers.values() if x.dtype and x.dtype.is_floating_point()]
    return {value: None if facts_of(value).rank else "a rank-0 constant" for value in floats}
