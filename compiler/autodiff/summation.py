"""Gradient summation: how the contributions to one tensor become its gradient.

A contribution from a Where counts only where its branch was selected. Zeroing the rest is put off until
it leaves the elementwise operators that feed only that branch, so that one selection at the end also
removes whatever infinity or NaN their derivatives produced.
"""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import gradient_type
from onnx_autodiff.compiler.build.containers import add_containers, zero_container
from onnx_autodiff.compiler.build.expr import Expr


class Unselected(enum.IntEnum):
    """What a contribution holds outside its mask."""

    ZEROS = enum.auto()
    FINITE = enum.auto()
    ANYTHING = enum.auto()


@dataclass(frozen=True)
class Contribution:
    """One term of a tensor's gradient. With a `mask`, it counts only where that holds."""

    gradient: Expr
    # Whether it may be infinite where it counts.
    unbounded: bool = False
    mask: Expr | None = None
    unselected: Unselected = Unselected.ZEROS

    def settled(self) -> Contribution:
        """Return this contribution with its mask applied."""
        g, mask = self.gradient, self.mask
        if mask is None or self.unselected == Unselected.ZEROS:
            return self
        clean = g * mask.cast(g.dtype) if self.unselected == Unselected.FINITE else g.op.where(mask, g, 0)
        return replace(self, gradient=clean.shaped_as(g), unselected=Unselected.ZEROS)

    def summed_to(self, x: Expr) -> Contribution:
        """Undo broadcasting. An entry of `x` was selected if any entry that it went into was."""
        if x.facts.containers or self.gradient.same_shape(x):
            return self
        g, mask = self.settled().gradient, self.mask
        if mask is not None:
            mask = mask.cast(ir.DataType.FLOAT).expand_as(g).sum_to(x) > 0
        return Contribution(g.sum_to(x), self.unbounded, mask)


def total(parts: Sequence[Contribution], name: str) -> Contribution:
    """Return the sum of `parts`, in one node that is called `name`."""
    if len(parts) == 1:
        return parts[0]
    masks = {part.mask.value: part.mask for part in parts if part.mask is not None}
    all_masked = all(part.mask is not None for part in parts)
    if not (all_masked and len(masks) == 1):
        parts = [part.settled() for part in parts]
    return Contribution(
        add([part.gradient for part in parts], name),
        any(part.unbounded for part in parts),
        functools.reduce(operator.or_, masks.values()) if all_masked else None,
        max(part.unselected for part in parts),
    )


def add(gradients: Sequence[Expr], name: str) -> Expr:
    first = gradients[0]
    if first.facts.containers:
        return add_containers(gradients)
    node = ir.Node("", "Sum", [g.value for g in gradients], name=first.op.context.node_names.fresh(name))
    return first.op.append(node, [first.facts.without_data()])[0]


def zeros(x: Expr) -> Expr:
    """Return the gradient of a forward value that nothing reaches."""
    return zero_container(x) if x.facts.containers else x.op.zeros_like(x, gradient_type(x.facts))
