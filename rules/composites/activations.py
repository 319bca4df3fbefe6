"""Activation functions as exporters write them out."""

from __future__ import annotations

import math

from onnx_autodiff.compiler.build.pattern import Pattern, Tensor, ops, product
from onnx_autodiff.rules.composites.formulas import formula_of, keeps_shape
from onnx_autodiff.rules.elementwise.activation import GELU_CUBIC, GELU_SLOPE


@formula_of("Gelu", when=keeps_shape)
def gelu(x: Tensor) -> Pattern:
    return product(x, 1 + ops.Erf(x / math.sqrt(2)), 0.5)


@formula_of("Gelu", when=keeps_shape, approximate="tanh")
def gelu_with_tanh(x: Tensor) -> Pattern:
    return product(x, 1 + ops.Tanh(GELU_SLOPE * (x + GELU_CUBIC * x**3)), 0.5)


@formula_of("Swish")
def swish(x: Tensor) -> Pattern:
    return x * ops.Sigmoid(x)


@formula_of("Sigmoid", when=keeps_shape)
def sigmoid(x: Tensor) -> Pattern:
    """Its parts give 0 times infinity far below 0."""
    return 1 / (1 + ops.Exp(-x))
