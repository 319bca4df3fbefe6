"""Finds out whether a model or its loss mixes the examples of a batch, so that splitting it matters.

If it does not, two micro-batches give the same mean gradient after they have traded some of their examples.
Shapes and places stay, so this also holds under dropout and for a fixed batch size.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable

import numpy as np

from onnx_autodiff.compiler.analysis.replicas import differing_values
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import operands
from onnx_autodiff.compiler.shapes.axes import nominal
from onnx_autodiff.compiler.shapes.facts import HALF_TYPES, Array, facts_of
from onnx_autodiff.compiler.shapes.sizes import Symbol
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.step.microbatches import Microbatch, split_batch
from onnx_autodiff.runtime.step.parallel import DataParallelStepper
from onnx_autodiff.runtime.step.stepper import Stepper

# In a larger micro-batch, the effect of one example on another fades towards the rounding errors.
_MOST_EXAMPLES = 8
# The relative change that summing in another order may cause.
_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2


def mixing_warnings(compiled: Compiled, stepper: Stepper) -> list[str]:
    """It runs five micro-batches on this rank alone, and changes no state."""
    # BatchNormalization in training mode has a warning of its own.
    if not isinstance(stepper, DataParallelStepper) or compiled.statistics:
        return []
    fixed = stepper.data.fixed_batch
    parts = split_batch(stepper.plan.rows(0), stepper.ranks.size, fixed)
    if len(parts) == 1 or fixed == 1:
        return []
    size, change = len(parts[0].rows), 0.0
    # A model may declare a free batch size, and still rely on one.
    for trial in dict.fromkeys([fixed or min(max(size, 2), _MOST_EXAMPLES), size]):
        with contextlib.suppress(AutodiffError):
            change = _change_after_trading(stepper, trial)
            break
    is_half = any(facts_of(y).dtype in HALF_TYPES for node in compiled.model.graph for y in node.outputs)
    if change <= (_HALF_TOLERANCE if is_half else _TOLERANCE):
        return []
    loss = f"its loss ({', '.join(compiled.options.loss) or compiled.manifest.loss})"
    place = f", probably at '{name}'" if (name := _suspect(compiled)) else ""
    return [
        f"The model or {loss} mixes the examples of a batch{place}. For the ranks, or for a fixed batch "
        f"size, a batch is split into {len(parts)} parts, and each example meets only those of its part. "
        "So the result is not that of the whole batch, which needs one process and a dynamic batch axis."
    ]


def _change_after_trading(stepper: DataParallelStepper, size: int) -> float:
    """The larger relative change, of the loss or of all gradients together."""
    rows = np.resize(np.concatenate([stepper.plan.rows(x) for x in range(2)]), 2 * size)
    first, second = rows[::2], rows[1::2]
    # Every third place, which parts neighbours and, as a rule, the two halves of a batch.
    traded = np.arange(size) % 3 == 0

    def means(*parts: Array) -> Arrays:
        return stepper.means([(0, Microbatch(part)) for part in parts], 0, Ranks())

    loss = stepper.manifest.loss
    counts = {*stepper.manifest.update["counts"], *stepper.manifest.update["reached"].values()}
    groups = [loss], [name for name in stepper.manifest.reduce if name != loss and name not in counts]
    with np.errstate(all="ignore"):
        # A mean over both may be near 0, so one alone also sets the scale.
        alone = means(first)
        scales = [_norm(alone[name] for name in names) for names in groups]
        del alone
        before = means(first, second)
        after = means(np.where(traded, second, first), np.where(traded, first, second))
        changes = [
            _norm(after[name] - before[name] for name in names) / (scale + _norm(map(before.get, names)) or 1)
            for names, scale in zip(groups, scales, strict=True)
        ]
    return max(filter(math.isfinite, changes), default=0.0)


def _norm(arrays: Iterable[Array | None]) -> float:
    return math.hypot(*(float(np.linalg.norm(np.asarray(x, np.float64))) for x in arrays))


def _suspect(compiled: Compiled) -> str | None:
    """The first tensor that has the batch on two axes, or that has lost it and is spread over it again."""
    data = compiled.data_inputs
    batch = {nominal(shape[0]) for x in data if (shape := facts_of(x).shape) and isinstance(shape[0], Symbol)}
    differing = differing_values(compiled.model, data)
    for node in compiled.model.graph:
        for y in node.outputs:
            if y.name == compiled.manifest.loss:
                return None
            axes = sum(nominal(size) in batch for size in facts_of(y).shape or ())
            if axes > 1:
                return y.name
            for x in operands(node) if axes else ():
                facts = facts_of(x)
                is_float = facts.dtype is not None and facts.dtype.is_floating_point()
                if x in differing and is_float and facts.static_shape is not None:
                    return x.name
    return None
