"""Fused products and activations, most of them from onnxruntime's optimiser, taken apart again."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.elementwise.activation import GELU_CUBIC, GELU_SLOPE
from onnx_autodiff.rules.nn.attention_ops import plus

# The attributes of each activation, in the order in which FusedConv lists their values.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "Celu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activated(x: Expr, name: str | None, settings: dict[str, float]) -> Expr:
    if not name:
        return x
    if name not in _ACTIVATIONS or not set(settings) <= set(_ACTIVATIONS[name]):
        raise Unsupported(f"its activation {name} {settings} is not covered; use the unoptimised model")
    return x.op.emit(name, x, **settings)


@decomposition("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def fused_matmul(
    op: Builder,
    node: ir.Node,
    a: Expr,
    b: Expr,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Expr:
    def arranged(x: Expr, flip: int, rows_first: int) -> Expr:
        batched = x.move_axis(0, -2) if rows_first else x
        return batched.mT if flip and x.rank > 1 else batched

    return (arranged(a, transA, transBatchA) @ arranged(b, transB, transBatchB)) * alpha


@decomposition("com.microsoft::FusedGemm")
def fused_gemm(
    op: Builder,
    node: ir.Node,
    a: Expr,
    b: Expr,
    c: Expr | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Expr:
    product = op.Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    settings = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(product, activation, {name: x for name, x in settings.items() if x is not None})


@decomposition("com.microsoft::FusedConv")
def fused_conv(
    op: Builder,
    node: ir.Node,
    x: Expr,
    w: Expr,
    bias: Expr | None = None,
    residual: Expr | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Expr:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = plus(op.Conv(x, w, bias, auto_pad=auto_pad, group=group, **window), residual)
    if activation == "Clip":
        return op.Clip(y, *activation_params)
    names = _ACTIVATIONS.get(activation or "", ())
    return _activated(y, activation, dict(zip(names, activation_params, strict=False)))


# The Gelus are spelled as `rules/composites` recognises them, because the operator only exists from opset 20.
@decomposition("com.microsoft::Gelu", "com.microsoft::BiasGelu")
def bias_gelu(op: Builder, node: ir.Node, x: Expr, bias: Expr | None = None) -> Expr:
    x = plus(x, bias)
    return x * 0.5 * (op.Erf(x * math.sqrt(0.5)) + 1)


@decomposition("com.microsoft::FastGelu")
def fast_gelu(op: Builder, node: ir.Node, x: Expr, bias: Expr | None = None) -> Expr:
    x = plus(x, bias)
    return x * 0.5 * (op.Tanh((x + x * x * x * GELU_CUBIC) * GELU_SLOPE) + 1)


@decomposition("com.microsoft::QuickGelu")
def quick_gelu(op: Builder, node: ir.Node, x: Expr, *, alpha: float = 1.702) -> Expr:
    return x * op.Sigmoid(x * alpha)


@decomposition("com.microsoft::GatedAdd")
def gated_add(op: Builder, node: ir.Node, x: Expr, y: Expr, gate: Expr, weight: Expr | None = None) -> Expr:
    if weight is not None:
        raise Unsupported("gate_weight is not covered; build the model for the CPU")
    return x + y * gate


@decomposition("SwiGLU")
def swiglu(op: Builder, node: ir.Node, gate: Expr, value: Expr, *, alpha: float = 1.0) -> Expr:
    # The schema's body calls Swish, which onnxruntime lacks at the opsets that have SwiGLU.
    return quick_gelu(op, node, gate, alpha=alpha) * value
