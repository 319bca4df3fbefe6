"""The support vector machines of ai.onnx.ml, as onnxruntime computes them.

Each is a linear model of its features or, if it has support vectors, of their kernel values.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import FLOAT, INT64, Builder, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.shapes.facts import Facts
from onnx_autodiff.rules.ml.linear_models import (
    Attributes,
    Shapes,
    best,
    both_classes,
    class_labels,
    estimator,
    label_at,
    linear,
    transformed,
)

# LIBSVM's settings for pairwise coupling.
_LEAST_PROBABILITY = 1e-7
_TOLERANCE = 0.005
_MOST_SWEEPS = 100


def _regressor_shapes(attributes: Attributes) -> Shapes:
    vectors = attributes.get("n_supports", 0)
    return {"coefficients": (1, -1), "rho": (-1,)} | ({"support_vectors": (vectors, -1)} if vectors else {})


@estimator("SVMRegressor", _regressor_shapes)
def svm_regressor(
    op: Builder,
    x: Expr,
    *,
    coefficients: Expr,
    rho: Expr,
    support_vectors: Expr | Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> list[Expr]:
    # onnxruntime ignores `post_transform` here.
    if one_class:
        raise Unsupported(
            "with one_class=1 it gives only the sign of its score; set one_class=0 for the score"
        )
    if isinstance(support_vectors, Expr):
        x = _kernel(x, support_vectors, kernel_type, *kernel_params[:3])
    return [linear(x, coefficients, _first(rho))]


def _classifier_shapes(attributes: Attributes) -> Shapes:
    classes, vectors = len(class_labels(attributes)), sum(attributes.get("vectors_per_class", ()))
    if not vectors:
        return {"coefficients": (classes, -1), "rho": (-1,)}
    return {"coefficients": (classes - 1, vectors), "rho": (-1,), "support_vectors": (vectors, -1)}


@estimator("SVMClassifier", _classifier_shapes)
def svm_classifier(
    op: Builder,
    x: Expr,
    *,
    coefficients: Expr,
    rho: Expr,
    support_vectors: Expr | Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> list[Expr]:
    labels = classlabels_strings or classlabels_ints
    if not isinstance(support_vectors, Expr):
        scores = linear(x, coefficients, _first(rho))
        winner = _binary_winner(scores, coefficients, bool(prob_a)) if len(labels) == 2 else best(scores)
        return [label_at(winner, labels), transformed(scores, post_transform)]
    kernel = _kernel(x, support_vectors, kernel_type, *kernel_params[:3])
    scores = _one_against_one(kernel, coefficients, vectors_per_class) + rho
    first_wins = (scores > 0).cast(FLOAT)
    label = label_at(best(_by_class(first_wins, len(labels)).sum(2)), labels)
    if prob_a:
        platt = op.Sigmoid(-(scores * op.constant(prob_a, FLOAT) + op.constant(prob_b, FLOAT)))
        odds = _by_class(op.Clip(platt, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), len(labels))
        return [label, transformed(_coupled(odds, len(labels)), post_transform)]
    if len(labels) > 2:
        return [label, transformed(scores, post_transform)]
    if post_transform == "NONE":
        return [label, op.concat([-scores, scores], 1)]
    return [label, both_classes(scores, post_transform)]


def _first(rho: Expr) -> Expr:
    return rho if rho.shape == (1,) else rho.slice(0, 0, 1)


def _kernel(x: Expr, vectors: Expr, kind: str, gamma: float = 0, coef0: float = 0, degree: float = 0) -> Expr:
    """Return the kernel matrix, as [examples, support vectors]."""
    op = x.op
    if kind == "RBF":
        # |x - v|^2 is expanded into products, which cancel less around the vectors' mean.
        centre = vectors.mean(0)
        x, vectors = x - centre, vectors - centre
        squares = (x**2).sum(1, keepdims=True) + (vectors**2).sum(1)
        return op.Exp(gamma * (2 * linear(x, vectors) - squares))
    if kind == "LINEAR":
        return linear(x, vectors)
    product = gamma * linear(x, vectors) + coef0
    return product**degree if kind == "POLY" else op.Tanh(product)


def _one_against_one(kernel: Expr, coefficients: Expr, vectors_per_class: Sequence[int]) -> Expr:
    """Return a score for each pair of classes.

    A support vector has a coefficient for each class but its own.
    """
    others, bounds = len(vectors_per_class) - 1, pairwise(accumulate(vectors_per_class, initial=0))
    sums = kernel.op.concat([linear(kernel.slice(1, *own), coefficients.slice(1, *own)) for own in bounds], 1)
    i, j = np.array(list(combinations(range(others + 1), 2)), np.int64).T
    return sums.take(i * others + j - 1, 1) + sums.take(j * others + i, 1)


def _by_class(first_wins: Expr, classes: int) -> Expr:
    """Return [examples, i, j] from one chance for each pair: the chance that i beats j, and 0 for i = j."""
    op, (i, j) = first_wins.op, np.triu_indices(classes, 1)
    columns = np.zeros((classes, classes), np.int64)
    columns[i, j], columns[j, i] = np.arange(2 * len(i)).reshape(2, -1)
    both = op.concat([first_wins, 1 - first_wins], 1)
    return both.take(columns, 1) * op.constant(1 - np.eye(classes), FLOAT)


def _binary_winner(scores: Expr, coefficients: Expr, calibrated: bool) -> Expr:
    """Return the class index. onnxruntime names the second whenever either score passes a threshold."""
    op, top = scores.op, scores.reduce("ReduceMax", 1)
    if calibrated:
        return best(scores)
    unsigned = coefficients.reduce("ReduceMin") >= 0
    passes = (unsigned & (top >= 0.5)) | (~unsigned & (top > 0))
    return op.Max(best(scores), passes.cast(INT64))


def _coupled(r: Expr, classes: int) -> Expr:
    """Return class probabilities by pairwise coupling, the second method of Wu, Lin and Weng (2004).

    It minimises p'Qp one coordinate at a time. The tolerance is so coarse that the exact minimum would be
    another function, so this is the same iteration, stopped at the same sweep for each example.
    """
    op, identity = r.op, np.eye(classes)
    diagonal = (r**2).sum(1)
    q = diagonal.unsqueeze(1) * op.constant(identity, FLOAT) - r * r.mT

    def residual(p: Expr) -> Expr:
        qp = (q * p.unsqueeze(1)).sum(2)
        return (p * qp).sum(1, keepdims=True) - qp

    start, facts = op.full(op.Shape(diagonal), 1 / classes, FLOAT), Facts(FLOAT, diagonal.facts.shape)
    limit, running = op.constant(max(_MOST_SWEEPS, classes)), op.constant(True)
    with op.scope("sweep") as body:
        ports = [op.placeholder("index", limit.facts.without_data())]
        ports += [op.placeholder("running", running.facts.without_data()), p := op.placeholder("p", facts)]
        body.inputs.extend(control_flow.declare_numbers(x.value, x.facts) for x in ports)
        error = op.Abs(residual(p)).reduce("ReduceMax", 1, keepdims=True)
        unsettled = (error >= _TOLERANCE / classes).cast(FLOAT)
        for i in range(classes):
            step = unsettled * (residual(p) / diagonal).slice(1, i, i + 1)
            p = (p + step * op.constant(identity[i], FLOAT)) / (1 + step)
        control_flow.add_output(op, unsettled.sum() > 0)
        control_flow.add_output(op, p)
    inputs = [limit.value, running.value, start.value]
    return op.append(ir.Node("", "Loop", inputs, [ir.AttrGraph("body", body)]), [facts])[0]
