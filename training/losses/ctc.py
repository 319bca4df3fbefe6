"""Connectionist temporal classification: the forward algorithm in log space, as a Scan over the frames."""

from __future__ import annotations

import math

import numpy as np

from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import INT64, Expr
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.training.losses.prediction import Prediction, Term
from onnx_autodiff.training.losses.targets import out_of_range_where, require_shape
from onnx_autodiff.training.probabilities.forms import NEVER


def ctc(
    p: Prediction,
    *,
    blank: int = 0,
    zero_infinity: bool = False,
    input_lengths: str | None = None,
    reduction: str = "mean",
) -> Term:
    if len(p.axes) != 3:
        raise AutodiffError(f"it needs [batch, frames, classes], and '{p.name}' is {p.tensor.facts}.")
    op = p.tensor.op
    log_p = p.log_softmax(2)
    if not 0 <= blank < (p.classes(2)["classes"] or math.inf):
        raise AutodiffError(f"blank={blank} is no class of '{p.name}', which is {p.tensor.facts}.")
    labels = p.input(INT64, [0, None], holds="sequences", blank=blank, **p.classes(2))
    running = (
        None if input_lengths is None else op.arange(log_p.shape[1]) < _frames(p, input_lengths).unsqueeze(1)
    )
    if p.kept is not None:
        # An example without frames is left out. With no labels either, its loss is 0.
        kept = p.kept.squeeze(2).expand(log_p.shape[:2])
        running = kept if running is None else kept & running
        labels = op.where(kept.cast(INT64).sum(1, keepdims=True) > 0, labels, -1).shaped_as(labels)
    lengths = (labels >= 0).cast(INT64).sum(1, keepdims=True)
    states = _states(labels, lengths, blank)
    alpha = _forward(log_p, states, running)

    # A path ends in the last label, or in the blank after it.
    to_end = 2 * lengths - op.arange(states.shape[1])
    likelihood = (alpha + _allowed((to_end >= 0) & (to_end <= 1), alpha)).reduce("ReduceLogSumExp", 1)
    losses = op.where(likelihood < NEVER / 2, 0 if zero_infinity else math.inf, -likelihood)
    if reduction == "mean":
        losses = losses * (1 / op.Max(lengths.squeeze(1).cast(losses.dtype), 1))
    return Term(losses.sum(), lambda: losses, p.examples(losses.dtype), log_p)


def _frames(p: Prediction, name: str) -> Expr:
    """How many frames each example has: a tensor of the model, or else a new input."""
    if name not in p.tensors:
        return p.input(INT64, [0], name, holds="lengths")
    lengths = p.tensor.op.wrap(p.tensors[name])
    if lengths.rank != 1:
        raise AutodiffError(f"input_lengths needs one number an example, and '{name}' is {lengths.facts}.")
    return require_shape(lengths, p.tensor.shape[:1]).cast(INT64)


def _states(labels: Expr, lengths: Expr, blank: int) -> Expr:
    """The labels with a blank before, between and after them. Padding becomes blanks."""
    op, (batch, longest) = labels.op, labels.shape
    checked = out_of_range_where(labels, (labels < 0) | labels.equals(blank))
    column = op.where(op.arange(longest) < lengths, checked, blank).unsqueeze(2)
    pairs = op.concat([op.full([batch, longest, 1], blank, INT64), column], axis=2)
    return op.concat([pairs.reshape([batch, 2 * longest]), op.full([batch, 1], blank, INT64)], axis=1)


def _allowed(condition: Expr, like: Expr) -> Expr:
    return (~condition).cast(like.dtype) * NEVER


def _forward(log_p: Expr, states: Expr, counted: Expr | None) -> Expr:
    """For each state, the log-probability of all paths over the `counted` frames that end in it."""
    op, (batch, count), steps = log_p.op, states.shape, log_p.shape[1]
    with op.serving("ctc/label_out_of_range"):
        emitted = op.GatherElements(log_p, states.unsqueeze(1).expand([batch, steps, count]), axis=2)
    # A path stays, moves on by one, or skips the blank between two labels that differ.
    moves = op.constant(np.array([[0], [1], [2]]), INT64)
    origins = op.arange(count) - moves
    sources = op.Max(origins, 0)
    differs = ~states.take(sources, axis=1).equals(states.unsqueeze(1))
    barriers = _allowed((origins >= 0) & ((moves < 2) | differs), log_p)

    def step(carried: list[Expr], frame: list[Expr]) -> control_flow.Step:
        (alpha,), (emission, *running) = carried, frame
        following = (alpha.take(sources, axis=1) + barriers).reduce("ReduceLogSumExp", 1) + emission
        return [op.where(running[0], following, alpha) if running else following], []

    scanned = [op.Max(emitted, NEVER).transpose([1, 0, 2])]
    if counted is not None:
        scanned.append(counted.mT.unsqueeze(2))
    start = _allowed(op.arange(count).equals(0), log_p).expand([batch, count])
    return control_flow.scan(op, [start], scanned, step)[0][0]
