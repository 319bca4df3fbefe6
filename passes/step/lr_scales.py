"""Resolves `--lr-scale`, the counterpart of PyTorch's parameter groups."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.passes.base.results import Program, Selection
from onnx_autodiff.passes.weights.names import Matcher, NoMatch


def learning_rate_scales(program: Program, selection: Selection) -> dict[ir.Value, float]:
    """Return the factor on the learning rate of each trained weight that has one other than 1."""
    options, trained = program.context.options, Matcher(selection.wrt, selection.aliases)
    scales = dict.fromkeys(program.adapted.head, options.head_lr_scale)
    for pattern, factor in options.lr_scales:
        try:
            scales |= dict.fromkeys(trained.match("--lr-scale", pattern), factor)
        except NoMatch as error:
            raise NoMatch(f"{error} Only the weights that are trained have a rate.") from error
    return {weight: scales[weight] for weight in selection.wrt if scales.get(weight, 1) != 1}
