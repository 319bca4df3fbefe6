"""The built-in losses, with PyTorch's arithmetic, keys and defaults. A loss's keywords are its keys."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnx_autodiff.compiler.build.expr import INT64, Expr, prod
from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.training.losses.ctc import ctc
from onnx_autodiff.training.losses.masks import count_kept
from onnx_autodiff.training.losses.prediction import LabelledSum, Prediction, Term
from onnx_autodiff.training.losses.targets import out_of_range_where
from onnx_autodiff.training.probabilities.forms import softplus

_COSINE_EPSILON = 1e-12
_MOST_NEGATIVES = 1024


def mse(p: Prediction) -> Term:
    return _of_entries(p, _error(p) ** 2, p.values())


def l1(p: Prediction) -> Term:
    return _of_entries(p, p.tensor.op.Abs(_error(p)), p.values())


def huber(p: Prediction, *, delta: float = 1.0) -> Term:
    if delta <= 0:
        raise UsageError(f"delta must be above 0, not {delta:g}.")
    error = _error(p)
    capped = error.op.Clip(error, -delta, delta)
    return _of_entries(p, capped * (error - 0.5 * capped), p.values())


def cosine(p: Prediction, *, axis: int = -1) -> Term:
    axis, x, target = p.axis(axis), p.masked(p.values()), p.target(holds="vectors")
    norms = [x.op.Sqrt(v.reduce("ReduceSumSquare", axis, True) + _COSINE_EPSILON) for v in (x, target)]
    term = _of_entries(p, 1 - (x * target).sum(axis, keepdims=True) / norms[0] / norms[1], p.values())
    return replace(term, entries=lambda: term.entries().squeeze(axis))


def contrastive(p: Prediction, *, temperature: float = 0.05, negatives: int = 0) -> Term:
    """InfoNCE with in-batch negatives: B anchors, their B positives, then `negatives` groups of B others."""
    if temperature <= 0:
        raise UsageError(f"temperature must be above 0, not {temperature:g}.")
    if not 0 <= negatives <= _MOST_NEGATIVES:
        raise UsageError(f"negatives is from 0 to {_MOST_NEGATIVES}, not {negatives}.")
    op, x, groups = p.tensor.op, _embeddings(p), 2 + negatives
    rows, width = x.shape
    if isinstance(rows, int) and rows % groups:
        raise AutodiffError(
            f"it needs a batch of {groups} equal groups, and '{p.name}' is {p.tensor.facts}. "
            "Export the model with a dynamic batch size."
        )
    p.targets.note({"loss": p.loss, "of": p.tensor.value.name, "groups": groups})
    unit, batch = x / op.Sqrt(x.reduce("ReduceSumSquare", 1, True) + _COSINE_EPSILON), rows // groups
    with op.serving(f"contrastive/batch_is_no_multiple_of_{groups}"):
        anchors = op.Reshape(unit, [groups, batch, width], allowzero=1).take(0)
    cosines = anchors @ unit.slice(0, batch).mT
    log_p = op.LogSoftmax(cosines * (1 / temperature), axis=1)
    return replace(_of_labels(log_p, op.arange(batch).unsqueeze(1), 1, -100, None), scores=cosines)


def bce_with_logits(p: Prediction, *, weight: str | None = None, pos_weight: str | None = None) -> Term:
    x, target = p.masked(p.logits()), p.target(holds="fractions")
    positive, negative = target * softplus(-x), (1 - target) * softplus(x)
    if pos_weight is not None:
        positive = positive * _per_class("pos_weight", pos_weight, x, -1)
    entries = positive + negative
    if weight is not None:
        entries = entries * _per_class("weight", weight, x, -1)
    with x.op.serving("scores"):
        log_p = -softplus(-x)
    term = _of_entries(p, entries, log_p)
    return replace(term, accuracy=(p.masked((x > 0).equals(target > 0.5).cast(x.dtype)).sum(), term.count))


def kl_div(p: Prediction, *, log_target: bool = False, logits: bool = False, axis: int = -1) -> Term:
    axis, op, found = p.axis(axis), p.tensor.op, p.probabilities
    holds = "log-probabilities" if log_target else "probabilities"
    if logits or (found is not None and not found.is_logarithm and (found.is_normalised or p.pool)):
        log_q, target = p.log_softmax(axis), p.target(holds=holds, axis=p.axes[axis])
    else:  # Entry by entry, so the classes may lie anywhere.
        log_q = p.log_probabilities(None, "Add logits=true")
        target = p.target(holds=holds, axis=p.axes[axis], any_axis=True)
    log_q = p.masked(log_q)
    if log_target:
        return _of_entries(p, _times(op.Exp(target), target - log_q), log_q)
    return _of_entries(p, _times(target, op.Log(op.where(target.equals(0), 1, target)) - log_q), log_q)


def nll(
    p: Prediction, *, weight: str | None = None, ignore_index: int = -100, shift: bool = False, axis: int = -1
) -> Term:
    axis = p.axis(axis)
    log_p = p.log_probabilities(axis, "Use cross-entropy")
    return _of_labels(log_p, _labels(p, log_p, axis, ignore_index, shift), axis, ignore_index, weight)


def cross_entropy(
    p: Prediction,
    *,
    weight: str | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    soft: bool = False,
    shift: bool = False,
    axis: int = -1,
) -> Term:
    if not 0 <= label_smoothing <= 1:
        raise UsageError(f"label_smoothing lies between 0 and 1, not at {label_smoothing:g}.")
    if soft and (shift or ignore_index != -100):
        raise UsageError("shift and ignore_index need class indices, so they exclude soft.")
    axis = p.axis(axis)
    # A masked position still predicts the label after it.
    log_p = (replace(p, mask=None) if shift and not p.pool else p).log_softmax(axis)
    if log_p.shape[axis] == 1:
        raise AutodiffError(
            f"'{p.name}' has one class along axis {axis}, so the loss would always be 0. "
            "Name another with axis=, or use bce-with-logits."
        )
    if soft:
        target = p.target(holds="probabilities", axis=p.axes[axis])
        return _of_soft_labels(p, log_p, target, axis, weight, label_smoothing)
    labels = _labels(p, log_p, axis, ignore_index, shift)
    return _of_labels(log_p, labels, axis, ignore_index, weight, label_smoothing)


LOSSES: dict[str, Callable[..., Term]] = {
    function.__name__.replace("_", "-"): function
    for function in (mse, l1, huber, cross_entropy, nll, bce_with_logits, kl_div, cosine, ctc, contrastive)
}
# Those that read their tensor as logits or as log-probabilities.
LOG_LOSSES = ("cross-entropy", "nll", "bce-with-logits", "kl-div", "ctc")


def _error(p: Prediction) -> Expr:
    is_bounded = p.probabilities is not None and not (
        p.probabilities.is_logarithm or p.probabilities.is_partial
    )
    return p.masked(p.values()) - p.target(**{"bounded": True} if is_bounded else {})


def _embeddings(p: Prediction) -> Expr:
    """[batch, width], less any axes of size 1."""
    x = p.values()
    if x.rank < 2 or sum(size != 1 for size in x.shape[1:]) > 1 or (p.pool and x.rank > 2):
        raise AutodiffError(
            f"it needs [batch, width] or [batch, tokens, width], and '{p.name}' is {p.tensor.facts}. "
            "Name such a tensor with of=NAME."
        )
    if p.kept is not None:
        raise AutodiffError(f"mask chooses the tokens to pool, and '{p.name}' is pooled already.")
    return x.reshape([x.shape[0], prod(x.shape[1:])])


def _of_entries(p: Prediction, entries: Expr, scores: Expr) -> Term:
    """`entries` has the rank of the prediction."""
    count = entries.op.Size(entries) if p.kept is None else count_kept(p.kept, entries)
    return Term(p.masked(entries).sum(), lambda: p.masked(entries), count.cast(entries.dtype), scores)


def _times(factor: Expr, logarithm: Expr) -> Expr:
    """The product, in which 0 times an infinity is 0."""
    return factor * factor.op.where(factor.equals(0), 0, logarithm)


def _labels(p: Prediction, log_p: Expr, axis: int, ignore_index: int, shift: bool) -> Expr:
    """Class indices in the shape of `log_p`, but for a size of 1 along `axis`."""
    others: list[int | None] = [other for other in range(log_p.rank) if other != axis]
    labels = p.input(
        INT64, others, holds="classes", ignore_index=ignore_index, shift=shift, **p.classes(axis)
    )
    if p.kept is not None:
        labels = labels.op.where(p.kept.squeeze(axis), labels, ignore_index).shaped_as(labels)
    if shift:
        if labels.rank == 0:
            raise AutodiffError(f"shift needs an axis of positions, and '{p.name}' is {p.tensor.facts}.")
        # Moving the labels, and not the logits, saves a copy of the largest tensor in the model.
        last = labels.op.full([*labels.shape[:-1], 1], ignore_index, INT64)
        labels = labels.op.concat([labels.slice(-1, 1), last], axis=-1)
    shape = [1 if other == axis else size for other, size in enumerate(log_p.shape)]
    return labels.op.Reshape(labels, shape, allowzero=1)


def _of_labels(
    log_p: Expr, labels: Expr, axis: int, ignore_index: int, weight: str | None, smoothing: float = 0.0
) -> Term:
    op, counts = log_p.op, ~labels.equals(ignore_index)
    counted, indices = counts.cast(log_p.dtype), out_of_range_where(labels, labels < 0) * counts.cast(INT64)
    weights = None if weight is None else _per_class("weight", weight, log_p, axis)
    label_weights = counted if weights is None else counted * weights.reshape([-1]).take(indices)
    with op.serving(f"{labels.value.name}/label_out_of_range"):
        gathered = op.GatherElements(log_p, indices, axis=axis)
    total = _times(label_weights, gathered).sum()
    labelled = (
        LabelledSum(total.value, label_weights.value, gathered.value) if axis == log_p.rank - 1 else None
    )

    def spread() -> Expr:
        return _times(
            counted, (log_p if weights is None else _times(weights, log_p)).mean(axis, keepdims=True)
        )

    def entries() -> Expr:
        picked = _times(label_weights, gathered)
        return (0 - ((1 - smoothing) * picked + smoothing * spread() if smoothing else picked)).squeeze(axis)

    if smoothing:
        total = (1 - smoothing) * total + smoothing * spread().sum()
    right = op.ArgMax(log_p, axis=axis).equals(labels).cast(log_p.dtype) * counted
    # Negating would print a loss of 0 as -0.
    return Term(0 - total, entries, label_weights.sum(), log_p, (right.sum(), counted.sum()), labelled)


def _of_soft_labels(
    p: Prediction, log_p: Expr, target: Expr, axis: int, weight: str | None, smoothing: float
) -> Term:
    op, mass = log_p.op, target
    if smoothing:
        mass = p.masked((1 - smoothing) * mass + smoothing / op.tensor(log_p.shape[axis], log_p.dtype))
    if weight is not None:
        mass = mass * _per_class("weight", weight, log_p, axis)
    is_right = op.ArgMax(log_p, axis=axis).equals(op.ArgMax(target, axis=axis))
    right = _of_entries(p, is_right.cast(log_p.dtype), log_p)
    products = _times(mass, log_p)
    return Term(-products.sum(), lambda: -products.sum(axis), right.count, log_p, (right.total, right.count))


def _per_class(key: str, text: str, x: Expr, axis: int) -> Expr:
    """The numbers of `1:2:0.5`, laid along `axis` of `x`. One number serves every class."""
    try:
        numbers = [float(part) for part in text.split(":")]
    except ValueError:
        numbers = [math.nan]
    if not all(0 <= number < math.inf for number in numbers):
        raise UsageError(f"{key} takes numbers of 0 or more, as in {key}=1:2:0.5, not '{text}'.")
    classes = x.shape[axis] if x.rank else 1
    if isinstance(classes, int) and len(numbers) not in (1, classes):
        raise AutodiffError(f"{key} has {len(numbers)} numbers for {classes} classes. Give one for each.")
    shape = [classes if other == axis % x.rank else 1 for other in range(x.rank)]
    vector = x.op.constant(np.array(numbers), x.dtype)
    return (vector.expand([classes]) if len(numbers) == 1 else vector).reshape(shape)
