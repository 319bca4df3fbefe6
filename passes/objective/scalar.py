"""Chooses the scalar that an optimizer minimises, or that is differentiated twice."""

from __future__ import annotations

import math

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.base.results import Loss, Selection


def choose_scalar(context: Context, selection: Selection, loss: Loss) -> str:
    """Return the name of the loss or, where one is needed without it, of the one scalar that is seeded."""
    options = context.options
    if options.optimizer is None and not options.is_second_order:
        return loss.name
    if options.optimizer is not None:
        _require_updatable(context, selection)
    objective, *others = selection.of
    shape = facts_of(objective).static_shape
    if others or shape is None or math.prod(shape) != 1:
        found = ", ".join(f"'{value.name}' is {facts_of(value)}" for value in selection.of)
        need = f"--mode {options.mode} needs" if options.is_second_order else "An optimizer minimises"
        advice = "Give the --loss another reduction" if loss.name else "Add a --loss, or name one with --of"
        raise AutodiffError(f"{need} one scalar, but {found}. {advice}.")
    if not objective.is_graph_output():
        context.model.graph.outputs.append(declare(objective, facts_of(objective)))
    return objective.name or ""


def _require_updatable(context: Context, selection: Selection) -> None:
    for value in selection.wrt:
        if not value.is_graph_input():
            raise AutodiffError(
                f"'{value.name}' is computed, so an optimizer cannot update it. Take it out of --wrt."
            )
        if not (value.is_initializer() or context.options.wrt):
            raise AutodiffError(
                f"The model has no weight to update. To update an input, use --wrt '{value.name}'."
            )
