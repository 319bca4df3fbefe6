"""LayerNorm and RMS norm as exporters write them out."""

from __future__ import annotations

from onnx_autodiff.compiler.build.pattern import Axes, Pattern, Scalar, Tensor, TrailingAxes, ops
from onnx_autodiff.rules.composites.formulas import formula_of, keeps_shape


def _mean(x: Pattern, axes: Axes) -> Pattern:
    return ops.ReduceMean(x, ..., axes=axes, keepdims=1)


@formula_of("LayerNormalization", when=keeps_shape)
def standardising(x: Tensor, epsilon: Scalar, axis: TrailingAxes) -> Pattern:
    centred = x - _mean(x, axis)
    return ops.Div(centred, ops.Sqrt(_mean(centred**2, axis) + epsilon))


@formula_of("LayerNormalization", when=keeps_shape)
def layer_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: Scalar, axis: TrailingAxes) -> Pattern:
    scaled = standardising(x, epsilon, axis) * scale
    return scaled | scaled + bias


@formula_of("RMSNormalization", when=keeps_shape)
def rms_norm(x: Tensor, scale: Tensor, epsilon: Scalar, axis: TrailingAxes) -> Pattern:
    root = ops.Sqrt(_mean(x**2, axis) + epsilon)
    return (ops.Div(x, root) | x * ops.Reciprocal(root)) * scale
