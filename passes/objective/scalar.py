"""Chooses the scalar that an optimizer minimises, and sees that what it would update is fit for that."""

from __future__ import annotations

import math

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.base.results import Loss, Selection


def scalar_to_minimise(context: Context, selection: Selection, loss: Loss) -> str:
    """Return the name of the loss or, for an optimizer without one, of the one scalar that is seeded."""
    if context.options.optimizer is None:
        return loss.name
    for value in selection.wrt:
        if not value.is_graph_input():
            raise AutodiffError(
                f"'{value.name}' is computed, so an optimizer cannot update it. Take it out of --wrt."
            )
        if not (value.is_initializer() or context.options.wrt):
            raise AutodiffError(
                f"The model has no weight to update. To update an input, use --wrt '{value.name}'."
            )
    if loss.name:
        return loss.name
    objective, *others = selection.of
    shape = facts_of(objective).static_shape
    if others or shape is None or math.prod(shape) != 1:
        found = ", ".join(f"'{value.name}' is {facts_of(value)}" for value in selection.of)
        raise AutodiffError(
            f"An optimizer minimises one scalar, but {found}. Add a --loss, or name one with --of."
        )
    if not objective.is_graph_output():
        context.model.graph.outputs.append(declare(objective, facts_of(objective)))
    return objective.name or ""
