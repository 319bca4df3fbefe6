"""Lays the tensor that `mask=NAME` names over the prediction."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import INT64, Expr, prod
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.sizes import Size
from onnx_autodiff.training.losses.targets import require_shape


@dataclass(frozen=True)
class Mask:
    name: str
    # Booleans of the prediction's rank, with a size of 1 along the axes that the mask lacks.
    kept: Expr
    # The prediction's axis for each of the mask's, and None for a spare one of size 1.
    axes: list[int | None]


def laid_over(mask: Expr, x: Expr, axes: list[int | None], *, broadcasts: bool = True) -> Mask:
    """Return the mask along these axes of `x`. A fixed size of 1 may broadcast; any other must match."""
    is_free = [
        axis is None or (broadcasts and size == 1)
        for axis, size in zip(axes, mask.facts.shape or (), strict=True)
    ]
    sizes = {axis: x.shape[axis or 0] for axis, free in zip(axes, is_free, strict=True) if not free}
    checked = require_shape(mask, [sizes.get(axis, 1) for axis in axes]) if axes else mask
    kept = checked.cast(ir.DataType.BOOL).reshape([sizes.get(axis, 1) for axis in range(x.rank)])
    return Mask(mask.value.name or "", kept, axes)


def matching_axes(mask: Expr, x: Expr, class_axis: int | None) -> list[int | None]:
    """Return the axes of `x` whose sizes fit those of the mask best, and the first ones in a tie."""
    ours, theirs = mask.facts.shape or (), x.facts.shape or ()
    spare = [axis for axis in reversed(range(mask.rank)) if ours[axis] == 1][: max(mask.rank - x.rank, 0)]
    sizes = [size for axis, size in enumerate(ours) if axis not in spare]
    scores = {}
    for axes in itertools.combinations(range(x.rank), len(sizes)):
        pairs = {axis: (size, theirs[axis]) for axis, size in zip(axes, sizes, strict=True) if size != 1}
        if class_axis not in pairs and not any(_differ(*pair) for pair in pairs.values()):
            scores[axes] = sum(_likeness(*pair) for pair in pairs.values()), tuple(pairs)
    if not scores:
        classes = (
            "" if class_axis is None else f", but for axis {class_axis}, which the loss takes as a whole"
        )
        raise AutodiffError(
            f"the mask '{mask.value.name}' is {mask.facts}, and '{x.value.name}' is {x.facts}. "
            f"A mask has some or all of the tensor's axes, in their order{classes}."
        )
    best = max(scores, key=lambda axes: scores[axes][0])
    if any(score == scores[best][0] and used != scores[best][1] for score, used in scores.values()):
        x.op.context.warn(
            f"The mask '{mask.value.name}' fits '{x.value.name}' in several ways, and is laid along its axes "
            f"{list(best)}. For others, give the mask all of the tensor's axes, with sizes of 1"
        )
    chosen = iter(best)
    return [None if axis in spare else next(chosen) for axis in range(mask.rank)]


def _differ(a: Size, b: Size) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a != b


def _likeness(a: Size, b: Size) -> int:
    return 2 if a == b else int(isinstance(a, int) == isinstance(b, int))


def count_kept(kept: Expr, entries: Expr) -> Expr:
    """Return how many of `entries` the booleans keep, as an int64 scalar."""
    copies = prod(n for n, own in zip(entries.shape, kept.facts.shape or (), strict=True) if own == 1)
    return kept.cast(INT64).sum() * copies
