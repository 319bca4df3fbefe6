"""The ai.onnx.ml operators that prepare the features of scikit-learn pipelines, and the trees.

Where the standard leaves a case open, this follows onnxruntime.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition, no_derivative
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr, prod
from onnx_autodiff.rules.common.surrogates import surrogate
from onnx_autodiff.rules.tensor.index import count_of, zero_pad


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


@decomposition(*_names("Imputer"))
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
    # A Where, whose mask also keeps out the NaN of whatever computed a missing entry.
    if not x.dtype.is_floating_point():
        missing, values = x.equals(replaced_value_int64), list[float](imputed_value_int64s)
    else:
        is_nan, values = math.isnan(replaced_value_float), list(imputed_value_floats)
        missing = op.IsNaN(x) if is_nan else x.equals(replaced_value_float)
    features = x.shape[min(1, x.rank - 1)] if len(values) > 1 else 1
    if len(values) == 1 or (isinstance(features, int) and features != len(values)):
        return op.where(missing, values[0], x)
    filler = op.constant(values, x.dtype)
    if x.rank > 2:  # onnxruntime counts the features along axis 1, but runs through them in memory order.
        filler = op.Tile(filler, [prod(x.shape) // len(values)]).reshape_as(x)
    return op.where(missing, filler, x).shaped_as(x)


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


def _as_batch(x: Expr) -> Expr:
    return x.unsqueeze(0) if x.rank == 1 else x
