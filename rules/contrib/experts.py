"""MoE and QMoE, as onnxruntime's CPU kernels compute them. The choice of experts is a constant."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import call
from onnx_autodiff.compiler.build.expr import END, Expr, widened
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.contrib.fused import fast_gelu, quick_gelu
from onnx_autodiff.rules.contrib.mixtures import Mixture, Own, mixture
from onnx_autodiff.rules.nn.attention_ops import plus, split_last
from onnx_autodiff.rules.quantized.packed import dequantize_packed

_THIRD_LAYER = "fc3 is not covered; interleave it with fc1 and set swiglu_fusion=1"


@mixture("com.microsoft::MoE")
def float_experts(
    node: ir.Node,
    x: Expr,
    logits: Expr,
    w1: Expr,
    b1: Expr | None,
    w2: Expr,
    b2: Expr | None = None,
    *third_layer: Expr | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **settings: Any,
) -> Mixture:
    if third_layer:
        raise Unsupported(_THIRD_LAYER)
    activation = call(_activation, [node], settings)

    def layer(h: Expr, own: Own, w: Expr, bias: Expr | None, inputs: Any) -> Expr:
        # The kernel reads the entries as [outputs, inputs], whichever way round the shape lists them.
        return _linear(h, own(w).reshape([w.shape[1] * w.shape[2] // inputs, inputs]), own, bias)

    def expert(tokens: Expr, own: Own) -> Expr:
        hidden = x.shape[-1]
        h = activation(layer(tokens, own, w1, b1, hidden))
        return layer(h, own, w2, b2, w2.shape[1] * w2.shape[2] // hidden)

    def gates(scores: Expr) -> Expr:
        return _softmax_gates(scores, k, normalize_routing_weights == 1)

    return Mixture(x, logits, gates, [w1, b1, w2, b2], expert)


def _rounds_activations(node: ir.Node) -> bool:
    """Blocks of 8 bits have no float kernel, and others leave it at accuracy level 4."""
    setting = node.attributes.get_int
    widths = [setting(f"{layer}expert_weight_bits") for layer in ("", "fc1_", "fc2_")]
    return bool(setting("block_size")) and (8 in widths or setting("accuracy_level") == 4)


@mixture("com.microsoft::QMoE", rounds=_rounds_activations)
def quantized_experts(
    node: ir.Node,
    x: Expr,
    logits: Expr,
    w1: Expr,
    scales1: Expr | None,
    b1: Expr | None,
    w2: Expr,
    scales2: Expr | None = None,
    b2: Expr | None = None,
    w3: Expr | None = None,
    scales3: Expr | None = None,
    b3: Expr | None = None,
    zeros1: Expr | None = None,
    zeros2: Expr | None = None,
    zeros3: Expr | None = None,
    mixing: Expr | None = None,
    *float_scales: Expr | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,  # The scales' shape says the same.
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
    **settings: Any,
) -> Mixture:
    if quant_type != "int" or float_scales or scales1 is None or scales2 is None:
        raise Unsupported("its experts are not integers with scales; quantize them to int4 or int8")
    if weights_prepacked == 1:
        raise Unsupported("its experts are laid out for a GPU; build the model for the CPU")
    if any(x is not None for x in (w3, scales3, b3, zeros3)):
        raise Unsupported(_THIRD_LAYER)
    activation = call(_activation, [node], settings)

    def expert(tokens: Expr, own: Own) -> Expr:
        first = _unpacked(own, w1, scales1, zeros1, fc1_expert_weight_bits or expert_weight_bits)
        second = _unpacked(own, w2, scales2, zeros2, fc2_expert_weight_bits or expert_weight_bits)
        return _linear(activation(_linear(tokens, first, own, b1)), second, own, b2)

    def gates(scores: Expr) -> Expr:
        if mixing is None:
            # Unlike MoE's kernel, this one normalises whatever the attribute says.
            return _softmax_gates(scores, k, normalised=True)
        given = widened(scores) * _chosen(widened(logits), k).cast(widened(scores).dtype)
        if normalize_routing_weights != 1:
            return given
        total = given.sum(1, keepdims=True)
        return given / x.op.where(total.equals(0), math.inf, total)

    parameters = [w1, scales1, b1, zeros1, w2, scales2, b2, zeros2]
    return Mixture(x, logits if mixing is None else mixing, gates, parameters, expert)


def _unpacked(own: Own, packed: Expr, scales: Expr, zero_points: Expr | None, bits: int) -> Expr:
    """Return one expert's matrix, [outputs, inputs]."""
    shape, by_block = packed.facts.static_shape, scales.rank == 3
    blocks = scales.shape[2] if by_block else 1
    if shape is None or not isinstance(blocks, int):
        raise Unsupported("its experts' sizes are not fixed; declare them in the model")
    outputs, inputs = shape[1], shape[2] * 8 // bits
    if isinstance(scales.shape[1], int) and scales.shape[1] != outputs:
        raise Unsupported("its experts are stored with their inputs first; build the model again")
    zeros = None if zero_points is None else own(zero_points)
    if zeros is not None and not by_block:
        # These are packed across the rows, and so read like one row of weights without a scale.
        unit, origin = packed.op.constant(1.0), packed.op.constant(0.0)
        padded = -(-outputs * bits // 8) * 8 // bits
        zeros = dequantize_packed(zeros, unit, origin, (1, outputs), bits, padded)
    return dequantize_packed(own(packed), own(scales), zeros, (outputs, inputs), bits, inputs // blocks)


def _linear(x: Expr, weight: Expr, own: Own, bias: Expr | None) -> Expr:
    return plus(x.op.Gemm(x, weight, transB=1), None if bias is None else own(bias))


def _chosen(logits: Expr, k: int) -> Expr:
    """Return a mask of each token's `k` best experts. The kernels give a tie to the later one."""
    op, count = logits.op, logits.shape[1]
    best = count - 1 - op.multi("TopK", 2, logits.slice(1, -1, -END, -1), [k], axis=1)[1]
    return best.unsqueeze(2).equals(op.arange(count)).cast(logits.dtype).sum(1) > 0


def _softmax_gates(logits: Expr, k: int, normalised: bool) -> Expr:
    op, logits = logits.op, widened(logits)
    chosen = _chosen(logits, k)
    if normalised:
        return op.Softmax(op.where(chosen, logits, -math.inf), axis=1)
    return op.Softmax(logits, axis=1) * chosen.cast(logits.dtype)


def _activation(
    node: ir.Node,
    *,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Callable[[Expr], Expr]:
    def swiglu(h: Expr) -> Expr:
        op, (tokens, width) = h.op, h.shape
        gate, linear = (x.squeeze(2) for x in split_last(h.reshape([tokens, width // 2, 2]), [1, 1]))
        if swiglu_limit < math.inf:
            gate, linear = op.Clip(gate, None, swiglu_limit), op.Clip(linear, -swiglu_limit, swiglu_limit)
        return quick_gelu(op, node, gate, alpha=activation_alpha) * (linear + activation_beta)

    functions: dict[str, Callable[[Expr], Expr]] = {
        "identity": lambda h: h,
        "relu": lambda h: h.op.Relu(h),
        "gelu": lambda h: fast_gelu(h.op, node, h),
        "silu": lambda h: quick_gelu(h.op, node, h, alpha=1),
        "swiglu": swiglu,
    }
    for setting, is_given in {
        f"activation_type={activation_type}": activation_type not in functions,
        f"swiglu_fusion={swiglu_fusion}": activation_type == "swiglu" and swiglu_fusion != 1,
        "swiglu_limit_after_activation": swiglu_limit_after_activation,
        "use_sparse_mixer": use_sparse_mixer,
    }.items():
        if is_given:
            raise Unsupported(f"{setting} is not covered, because onnxruntime computes it only on a GPU")
    return functions[activation_type]
