"""Backward growth and gradient summation for the top graph, and through it for every graph that it runs."""

from __future__ import annotations

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.reverse import Backward, grow
from onnx_autodiff.passes.base.results import Objective


def grow_backward(context: Context, objective: Objective) -> tuple[Backward, dict[str, str], dict[str, str]]:
    """Return the backward graph, and the names of its seeds and gradients by those of their tensors."""
    selection, fresh = objective.selection, context.names.fresh
    # The interface picks its names first.
    seeds = {x.name or "": fresh(f"{x.name}_grad") for x in ([] if objective.scalar else selection.of)}
    gradients = {x.name or "": fresh(f"{x.name}_grad") for x in selection.wrt}
    backward = grow(context, context.model.graph, selection.wrt, selection.of, stopped=set(selection.stopped))
    return backward, seeds, gradients
