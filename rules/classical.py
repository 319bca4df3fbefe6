"""The ai.onnx.ml operators of scikit-learn pipelines. Their weights are attributes, and get no gradient.

Where the standard leaves a case open, this follows onnxruntime.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.expr import FLOAT, INT64, Expr, prod
from onnx_autodiff.compiler.registry import no_derivative
from onnx_autodiff.compiler.shapes.facts import Facts
from onnx_autodiff.rules.index import count_of, zero_pad
from onnx_autodiff.rules.surrogates import surrogate

# The constant of Winitzki's approximation to the inverse error function.
_WINITZKI = 0.147
# SOFTMAX_ZERO leaves out the scores that are this close to 0.
_NEGLIGIBLE = 1e-7


def _names(*op_types: str) -> list[str]:
    return [f"ai.onnx.ml::{op_type}" for op_type in op_types]


no_derivative(
    *_names("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
    reason="a tree's result is constant between its thresholds",
)
no_derivative(*_names("Binarizer"), reason="it is constant on each side of its threshold")
no_derivative(*_names("LabelEncoder", "OneHotEncoder"), reason="it looks its input up as a category")


@surrogate(*_names("Scaler"))
def scaler(op: Builder, node: ir.Node, x: Expr, *, offset: Sequence[float], scale: Sequence[float]) -> Expr:
    return ((x.cast(FLOAT) - op.constant(offset, FLOAT)) * op.constant(scale, FLOAT)).shaped_as(x)


@surrogate(*_names("Normalizer"))
def normalizer(op: Builder, node: ir.Node, x: Expr, *, norm: str = "MAX") -> Expr:
    x = x.cast(FLOAT)
    if norm == "MAX":
        largest = x.reduce("ReduceMax", -1, keepdims=True)
        return x / (largest + largest.equals(0).cast(FLOAT))
    total = x.reduce(f"Reduce{norm}", -1, keepdims=True)
    nonzero = (total > 0).cast(FLOAT)
    return x * (nonzero / (total + (1 - nonzero)))


@surrogate(*_names("Imputer"))
def imputer(
    op: Builder,
    node: ir.Node,
    x: Expr,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Expr:
    """What is filled in is a constant, and any constant has the same derivative."""
    missing = op.IsNaN(x) if math.isnan(replaced_value_float) else x.equals(replaced_value_float)
    return op.where(missing, 0, x) if x.dtype.is_floating_point() else x


@surrogate(*_names("ArrayFeatureExtractor"))
def array_feature_extractor(op: Builder, node: ir.Node, x: Expr, indices: Expr) -> Expr:
    return _as_batch(x).take(indices.reshape([count_of(indices)]), -1)


@surrogate(*_names("FeatureVectorizer"))
def feature_vectorizer(op: Builder, node: ir.Node, *parts: Expr, inputdimensions: Sequence[int]) -> Expr:
    columns = []
    for part, width in zip(map(_as_batch, parts), inputdimensions, strict=False):
        rows = part.cast(FLOAT).reshape([part.shape[0], prod(part.shape[1:])])
        if rows.shape[1] != width:
            rows = zero_pad(rows, {1: (0, width)}).slice(1, 0, width).sized([rows.shape[0], width])
        columns.append(rows)
    return op.concat(columns, 1)


@surrogate(*_names("LinearRegressor"))
def linear_regressor(
    op: Builder,
    node: ir.Node,
    x: Expr,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Expr:
    return _transformed(_scores(x, coefficients, intercepts, targets), post_transform)


@surrogate(*_names("LinearClassifier"))
def linear_classifier(
    op: Builder,
    node: ir.Node,
    x: Expr,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Expr]:
    rows = len(intercepts) or len(classlabels_strings or classlabels_ints)
    scores = (_both_classes if rows == 1 else _transformed)(
        _scores(x, coefficients, intercepts, rows), post_transform
    )
    label = Facts(ir.DataType.STRING if classlabels_strings else INT64, (op.size_of(scores.shape[0]),))
    return [op.placeholder("label", label), scores]


def _as_batch(x: Expr) -> Expr:
    return x.unsqueeze(0) if x.rank == 1 else x


def _scores(x: Expr, coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Expr:
    weights = x.op.constant(np.reshape(coefficients, (count, -1)), FLOAT)
    bias = x.op.constant(intercepts, FLOAT) if len(intercepts) == count else None
    return x.op.Gemm(_as_batch(x).cast(FLOAT), weights, bias, transB=1)


def _transformed(scores: Expr, post_transform: str) -> Expr:
    op = scores.op
    if post_transform == "PROBIT":
        return _probit(scores)
    # A single score is left as it is.
    if post_transform == "NONE" or scores.shape[1] == 1:
        return scores
    if post_transform == "SOFTMAX_ZERO":
        scores = op.where(op.Abs(scores) > _NEGLIGIBLE, scores, float(FLOAT.min))
    return op.Sigmoid(scores) if post_transform == "LOGISTIC" else op.Softmax(scores)


def _both_classes(score: Expr, post_transform: str) -> Expr:
    """The scores of a binary classifier that has coefficients for its second class only."""
    if post_transform == "PROBIT":
        raise Unsupported(
            "onnxruntime leaves half of its PROBIT scores undefined; give it coefficients for both classes"
        )
    second = score.op.Sigmoid(score) if post_transform == "LOGISTIC" else score
    return score.op.concat([1 - second, second], 1)


def _probit(p: Expr) -> Expr:
    """Winitzki's formula, rearranged so that its derivative at 1/2 is not 0 / 0."""
    op, u = p.op, 2 * p - 1
    square = u**2
    log, small = op.Log(1 - square), square < 0.01
    series = 1 + square * (1 / 2 + square * (1 / 3 + square / 4))
    ratio = op.where(small, series, -log / (square + small.cast(FLOAT)))
    v = 2 / (math.pi * _WINITZKI) + log / 2
    return u * op.Sqrt(2 / _WINITZKI * ratio / (v + op.Sqrt(v**2 - log / _WINITZKI)))
