"""Shapes of the `ai.onnx.ml` models that onnx infers little from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.shapes.facts import Facts
from onnx_autodiff.compiler.shapes.operators import Inferred, shape_rule
from onnx_autodiff.compiler.shapes.sizes import unknown


@shape_rule("ai.onnx.ml::TreeEnsembleClassifier ai.onnx.ml::SVMClassifier")
def classifier(x: Facts, *, classlabels_strings: Sequence[str] = (), **_: Any) -> Inferred:
    rows = x.shape[0] if x.shape and len(x.shape) == 2 else unknown()
    label = ir.DataType.STRING if classlabels_strings else ir.DataType.INT64
    return [Facts(label, (rows,)), Facts(ir.DataType.FLOAT, (rows, unknown()))]


@shape_rule("ai.onnx.ml::TreeEnsembleRegressor ai.onnx.ml::SVMRegressor")
def regressor(x: Facts, *, n_targets: int = 1, **_: Any) -> Inferred:
    return [Facts(ir.DataType.FLOAT, (x.shape[0] if x.shape and len(x.shape) == 2 else unknown(), n_targets))]
