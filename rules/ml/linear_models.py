"""The linear models of ai.onnx.ml, written in standard operators so that their weights can be tensors.

Where the standard leaves a case open, this follows onnxruntime.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Function, call, decomposition
from onnx_autodiff.compiler.build.expr import FLOAT, INT64, Builder, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.compiler.shapes.inference import attribute_values

# The constant of Winitzki's approximation to the inverse error function.
_WINITZKI = 0.147
# SOFTMAX_ZERO leaves out the scores that are this close to 0.
_NEGLIGIBLE = 1e-7

Attributes = Mapping[str, Any]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Estimator:
    """An operator that keeps its weights in attributes."""

    # Called as `formula(op, features, **attributes)`, with tensors in the place of those attributes.
    formula: Callable[..., list[Expr]]
    shapes: Callable[[Attributes], Shapes]

    def weights(self, node: ir.Node) -> dict[str, Array]:
        """Return the weights by attribute, in the shapes that the formula takes."""
        attributes = attribute_values(node)
        return {
            name: np.asarray(attributes[name], np.float32).reshape(shape)
            for name, shape in self.shapes(attributes).items()
            if attributes.get(name)
        }

    def outputs(self, op: Builder, node: ir.Node, x: Expr, weights: Mapping[str, Expr]) -> list[Expr]:
        features = x if x.facts.rank == 2 else op.Flatten(x, axis=-1)
        return list(call(self.formula, [op, features.cast(FLOAT)], attribute_values(node) | dict(weights)))


ESTIMATORS: dict[str, Estimator] = {}


def estimator(op_type: str, shapes: Callable[[Attributes], Shapes]) -> Callable[[Function], Function]:
    """Register a formula. It is also the operator's decomposition, in which the weights are constants."""

    def register(formula: Function) -> Function:
        entry = ESTIMATORS[f"ai.onnx.ml::{op_type}"] = Estimator(formula, shapes)

        @decomposition(f"ai.onnx.ml::{op_type}")
        def with_constant_weights(op: Builder, node: ir.Node, x: Expr, **_: Any) -> list[Expr]:
            weights = {name: op.constant(values) for name, values in entry.weights(node).items()}
            return entry.outputs(op, node, x, weights)

        return formula

    return register


def _regressor_shapes(attributes: Attributes) -> Shapes:
    targets = attributes.get("targets", 1)
    has_bias = len(attributes.get("intercepts", ())) == targets
    return {"coefficients": (targets, -1)} | ({"intercepts": (targets,)} if has_bias else {})


@estimator("LinearRegressor", _regressor_shapes)
def linear_regressor(
    op: Builder,
    x: Expr,
    *,
    coefficients: Expr,
    intercepts: Expr | Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> list[Expr]:
    return [transformed(linear(x, coefficients, intercepts), post_transform)]


def _classifier_shapes(attributes: Attributes) -> Shapes:
    rows = len(attributes.get("intercepts") or class_labels(attributes))
    return {"coefficients": (rows, -1), "intercepts": (rows,)}


@estimator("LinearClassifier", _classifier_shapes)
def linear_classifier(
    op: Builder,
    x: Expr,
    *,
    coefficients: Expr,
    intercepts: Expr | Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Expr]:
    scores, labels = linear(x, coefficients, intercepts), classlabels_strings or classlabels_ints
    if coefficients.shape[0] != 1:
        return [label_at(best(scores), labels), transformed(scores, post_transform)]
    positive = (scores.squeeze(1) > 0).cast(INT64)
    if len(labels) != 2:
        unnamed = ["0", "1"] if classlabels_strings else [0, 1]
        return [label_at(positive, unnamed), transformed(scores, post_transform)]
    return [label_at(positive, labels), both_classes(scores, post_transform)]


def linear(x: Expr, coefficients: Expr, intercepts: Expr | Sequence[float] = ()) -> Expr:
    return x.op.Gemm(x, coefficients, intercepts if isinstance(intercepts, Expr) else None, transB=1)


def class_labels(attributes: Attributes) -> Sequence[object]:
    return list(attributes.get("classlabels_strings") or attributes["classlabels_ints"])


def best(scores: Expr) -> Expr:
    """Return the column of each row's first largest score."""
    return scores.op.ArgMax(scores, axis=1, keepdims=0)


def label_at(columns: Expr, labels: Sequence[object]) -> Expr:
    op = columns.op
    named = isinstance(labels[0], str | bytes)
    return (op.Constant(value_strings=list(labels)) if named else op.constant(labels, INT64)).take(columns)


def transformed(scores: Expr, post_transform: str) -> Expr:
    op = scores.op
    if post_transform == "PROBIT":
        return _probit(scores)
    # A single score is left as it is.
    if post_transform == "NONE" or scores.shape[1] == 1:
        return scores
    if post_transform == "SOFTMAX_ZERO":
        scores = op.where(op.Abs(scores) > _NEGLIGIBLE, scores, float(FLOAT.min))
    return op.Sigmoid(scores) if post_transform == "LOGISTIC" else op.Softmax(scores)


def both_classes(score: Expr, post_transform: str) -> Expr:
    """Return the scores of a binary classifier that has coefficients for its second class only."""
    if post_transform == "PROBIT":
        raise Unsupported(
            "onnxruntime leaves half of its PROBIT scores undefined; give it coefficients for both classes"
        )
    second = score.op.Sigmoid(score) if post_transform == "LOGISTIC" else score
    return score.op.concat([1 - second, second], 1)


def _probit(p: Expr) -> Expr:
    """Return Winitzki's probit, rearranged so that its derivative at 1/2 is not 0 / 0."""
    op, u = p.op, 2 * p - 1
    square = u**2
    log, small = op.Log(1 - square), square < 0.01
    series = 1 + square * (1 / 2 + square * (1 / 3 + square / 4))
    ratio = op.where(small, series, -log / (square + small.cast(FLOAT)))
    v = 2 / (math.pi * _WINITZKI) + log / 2
    return u * op.Sqrt(2 / _WINITZKI * ratio / (v + op.Sqrt(v**2 - log / _WINITZKI)))
