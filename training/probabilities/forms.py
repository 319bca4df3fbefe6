"""Probabilities as formulas for their logarithm and log-odds, which stay accurate where they round off."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Expr, prod, widened
from onnx_autodiff.compiler.shapes.facts import facts_of

# Emits a tensor. Nothing is built until a loss asks, and then in the graph that it asks in.
Formula = Callable[[Builder], Expr]
# Stands for log 0. It is finite, so that no difference of two is NaN.
NEVER = -1e30
# The slope of the logarithm is capped at the inverse of these. PyTorch's BCELoss has the first.
LEAST, LEAST_HALF = 1e-12, 5e-5


@dataclass(frozen=True)
class Probabilities:
    """What is known of a tensor that holds `scale * p`, or its logarithm, where p lies between 0 and 1."""

    # The operator that made them, for messages.
    origin: str
    # log(p), and log(p / (1 - p)).
    log: Formula
    logit: Formula
    scale: float = 1.0
    is_logarithm: bool = False
    # Whether they derive from classes that exclude each other, and the negative axis of those if it is known.
    is_categorical: bool = False
    axis: int | None = None
    # Whether p is known to sum to one along that axis.
    is_normalised: bool = False
    # Whether the formulas start from logits, rather than from rounded probabilities.
    has_logits: bool = True
    # Whether some branches or parts hold something else, for which both formulas give the values as they are.
    is_partial: bool = False
    # The smallest p whose inverse the tensor's type, and each on the way to it, can hold as a gradient.
    least: float = LEAST

    def mapped(self, function: Callable[[Expr], Expr]) -> Probabilities:
        """After a function that only moves entries."""
        return replace(self, log=lambda op: function(self.log(op)), logit=lambda op: function(self.logit(op)))

    def log_complement(self, op: Builder) -> Expr:
        return -softplus(self.logit(op))

    def complement(self) -> Probabilities:
        """1 - p"""
        flipped = replace(self, log=self.log_complement, logit=lambda op: -self.logit(op))
        return replace(flipped, axis=None, is_normalised=False)

    def with_log(self, log: Formula) -> Probabilities:
        """Other probabilities, of which only the logarithm is at hand."""

        def logit(op: Builder) -> Expr:
            return op.Max(log(op), NEVER) - safe_log(1 - op.Exp(log(op)), self.least)

        return replace(self, log=log, logit=logit, is_normalised=False)

    def rescaled(self, scale: float) -> Probabilities:
        """The same tensor, as a multiple of another `scale`."""
        if math.isclose(scale, self.scale, rel_tol=1e-3):  # Half precision holds 1/3 no better.
            return replace(self, scale=scale)
        return replace(self.with_log(lambda op: self.log(op) + math.log(self.scale / scale)), scale=scale)

    def read_from(self, value: ir.Value) -> Probabilities:
        """With formulas that start at `value`, the tensor itself, and so skip nothing before it."""
        x = given(value)
        if self.is_logarithm:
            return replace(self.with_log(lambda op: x(op) - math.log(self.scale)), has_logits=False)

        def log(op: Builder) -> Expr:
            return safe_log(x(op) / self.scale, self.least)

        def logit(op: Builder) -> Expr:
            return log(op) - safe_log(1 - x(op) / self.scale, self.least)

        return replace(self, log=log, logit=logit, has_logits=False, is_normalised=False)


def given(value: ir.Value) -> Formula:
    return lambda op: widened(op.wrap(value))


def least_of(*values: ir.Value) -> float:
    is_half = any(facts_of(value).dtype == ir.DataType.FLOAT16 for value in values)
    return LEAST_HALF if is_half else LEAST


def safe_log(p: Expr, least: float) -> Expr:
    """log(p), continued below `least` by its tangent, so that it and its slope are finite at 0."""
    return p.op.Log(p.op.Max(p, least)) + (p.op.Clip(p, 0, least) * (1 / least) - 1)


def softplus(x: Expr) -> Expr:
    """log(1 + exp(x)). The usual stable form, with Max and Abs, has the wrong gradient at 0."""
    if x.dtype != ir.DataType.DOUBLE:
        return x.op.Softplus(x)
    # In float64, onnxruntime's Softplus overflows or is missing.
    above = (x >= 0).cast(x.dtype)
    return above * x + x.op.Log(1 + x.op.Exp((1 - 2 * above) * x))


def rounded(origin: str, value: ir.Value, *, is_categorical: bool = False) -> Probabilities:
    """Those that `value` holds, with no logits behind them."""
    x = given(value)
    return Probabilities(origin, x, x, is_categorical=is_categorical, least=least_of(value)).read_from(value)


def sigmoid(logits: Formula) -> Probabilities:
    return Probabilities("Sigmoid", lambda op: -softplus(-logits(op)), logits)


def softmax(logits: Formula, axes: Sequence[int]) -> Probabilities:
    """Along these negative axes together."""

    def log_total(x: Expr) -> Expr:
        return x.reduce("ReduceLogSumExp", axes, keepdims=True)

    def log(op: Builder) -> Expr:
        x = logits(op)
        return op.LogSoftmax(x, axis=axes[0]) if len(axes) == 1 else x - log_total(x)

    def logit(op: Builder) -> Expr:
        # 1 - p rounds off for a class that takes nearly all, and there it is the sum of the others.
        log_p = op.Max(log(op), NEVER)
        leads = log_p > math.log(0.75)
        others = op.where(leads, NEVER, log_p)
        return log_p - op.where(leads, log_total(others), op.Log(1 - op.Exp(others)))

    axis = axes[0] if len(axes) == 1 else None
    return Probabilities(
        "Softmax", log, logit, is_categorical=True, axis=axis, is_normalised=axis is not None
    )


def combined(parts: Sequence[Probabilities], log: Formula, logit: Formula) -> Probabilities:
    """What holds for a tensor that is made of `parts`."""
    first = next((part for part in parts if part.has_logits and not part.is_partial), parts[0])
    axes = {part.axis for part in parts} - {None}
    return replace(
        first,
        log=log,
        logit=logit,
        is_categorical=any(part.is_categorical for part in parts),
        axis=axes.pop() if len(axes) == 1 else None,
        is_normalised=False,
        is_partial=any(part.is_partial or part.is_logarithm != first.is_logarithm for part in parts),
        least=max(part.least for part in parts),
    )


def joined(parts: Sequence[Probabilities], join: Callable[[Builder, list[Formula]], Expr]) -> Probabilities:
    """Entries that each come from one of `parts`, which `join` puts together."""
    scale = 1.0 if any(part.is_partial for part in parts) else max(part.scale for part in parts)
    parts = [part.rescaled(scale) for part in parts]
    logs, logits = [part.log for part in parts], [part.logit for part in parts]
    return combined(parts, lambda op: join(op, logs), lambda op: join(op, logits))


def mixture(parts: Sequence[Probabilities]) -> Probabilities:
    """Their sum, as a weighted mean that is taken in log space."""
    scale = sum(part.scale for part in parts)

    def mean(op: Builder, logs: Sequence[Expr]) -> Expr:
        terms = [op.Max(x, NEVER) + math.log(p.scale / scale) for x, p in zip(logs, parts, strict=True)]
        largest = op.Max(*terms)
        return largest + op.Log(op.Sum(*(op.Exp(term - largest) for term in terms)))

    def log(op: Builder) -> Expr:
        return mean(op, [part.log(op) for part in parts])

    def logit(op: Builder) -> Expr:
        return log(op) - mean(op, [part.log_complement(op) for part in parts])

    return replace(combined(parts, log, logit), scale=scale)


def averaged(p: Probabilities, axes: Sequence[int], keepdims: bool) -> Probabilities:
    """Their mean along `axes`, taken in log space."""

    def mean(x: Expr) -> Expr:
        count = x.op.tensor(prod(x.shape[axis] for axis in axes), x.dtype)
        return x.op.Max(x, NEVER).reduce("ReduceLogSumExp", axes, keepdims) - x.op.Log(count)

    def log(op: Builder) -> Expr:
        return mean(p.log(op))

    return replace(p, log=log, logit=lambda op: log(op) - mean(p.log_complement(op)), is_normalised=False)


def product(a: Probabilities, b: Probabilities) -> Probabilities:
    both = combined([a, b], a.log, a.logit).with_log(lambda op: a.log(op) + b.log(op))
    return replace(both, scale=a.scale * b.scale, axis=None)


def shared(p: Probabilities) -> Probabilities:
    """With formulas that run once for each graph, however many others are built on them."""
    return replace(p, log=functools.cache(p.log), logit=functools.cache(p.logit))
