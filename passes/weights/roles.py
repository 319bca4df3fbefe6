"""The roles that a constant plays, seen through rearrangements, function calls and subgraphs."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.graph.op_sets import COPYING, REARRANGING, source_through
from onnx_autodiff.compiler.graph.ports import Functions

# Roles of learned values.
KERNEL = "a kernel"
BIAS = "a bias"
NORM = "a norm's scale or shift"
WEIGHT_ROLES = frozenset({KERNEL, BIAS, NORM})

# Roles where only the values or the name can tell.
OPERAND = "an operand"
ADDEND = "an addend"
FILL = "a fill value"
EXPONENT = "an exponent"
INITIAL = "an initial value"
INSTANCE_NORM = "an instance norm's scale or shift"

# Roles of what is never learned.
STATISTIC = "a running statistic"
QUANTIZATION = "a quantization parameter"
MASK = "a mask"
ROTARY = "a rotary or position table"
SETTING = "an operator's setting"
SHAPE = "only its shape or type is read"
FIXED_ROLES = (STATISTIC, QUANTIZATION, ROTARY, MASK, SETTING, SHAPE)

_ROLES: dict[str, dict[int, str]] = {
    op_type: roles
    for op_types, roles in {
        "MatMul FusedMatMul Einsum": {0: KERNEL, 1: KERNEL, 2: KERNEL},
        "Gemm FusedGemm Conv ConvTranspose FusedConv": {0: KERNEL, 1: KERNEL, 2: BIAS},
        "DeformConv": {1: KERNEL, 3: BIAS},
        "RNN GRU LSTM": {1: KERNEL, 2: KERNEL, 3: BIAS, 5: INITIAL, 6: INITIAL, 7: KERNEL},
        "PRelu": {1: KERNEL},
        "BiasGelu FastGelu": {1: BIAS},
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization": {1: NORM, 2: NORM},
        "GroupNormalization GroupNorm": {1: NORM, 2: NORM},
        "SkipLayerNormalization SkipSimplifiedLayerNormalization": {2: NORM, 3: NORM, 4: BIAS},
        "BatchNormalization": {1: NORM, 2: NORM, 3: STATISTIC, 4: STATISTIC},
        "InstanceNormalization": {1: INSTANCE_NORM, 2: INSTANCE_NORM},
        "QuantizeLinear DequantizeLinear": {1: QUANTIZATION, 2: QUANTIZATION},
        "MatMulNBits": {2: QUANTIZATION, 3: QUANTIZATION, 5: BIAS},
        "GatherBlockQuantized MatMulBnb4": {2: QUANTIZATION},
        "DynamicQuantizeLSTM": {
            3: BIAS,
            5: INITIAL,
            6: INITIAL,
            7: KERNEL,
            8: QUANTIZATION,
            10: QUANTIZATION,
        },
        "QAttention": {2: BIAS, 3: QUANTIZATION, 4: QUANTIZATION},
        "QEmbedLayerNormalization": dict.fromkeys(range(8, 13), QUANTIZATION),
        "MoE": {2: KERNEL, 3: BIAS, 4: KERNEL, 5: BIAS},
        "QMoE": {3: QUANTIZATION, 4: BIAS, 6: QUANTIZATION, 7: BIAS},
        "CausalConvWithState": {1: KERNEL, 2: BIAS},
        "GatedRMSNorm": {1: NORM},
        "DynamicQuantizeMatMul": {2: QUANTIZATION, 4: BIAS},
        "MatMulIntegerToFloat": {2: QUANTIZATION, 3: QUANTIZATION, 6: BIAS},
        "Attention": {1: KERNEL, 2: BIAS, 3: MASK},
        "MultiHeadAttention": {3: BIAS},
        "EmbedLayerNormalization": {2: KERNEL, 3: KERNEL, 4: KERNEL, 5: NORM, 6: NORM},
        "GroupQueryAttention": {7: ROTARY, 8: ROTARY},
        "RotaryEmbedding MRotaryEmbedding": {1: ROTARY, 2: ROTARY, 3: ROTARY},
        "Equal Less LessOrEqual Greater GreaterOrEqual": {0: MASK, 1: MASK},
        "Resize Upsample Clip OneHot": {1: SETTING, 2: SETTING},
        "Pad STFT NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss": {2: SETTING},
        "Dropout RoiAlign": {1: SETTING},
        "Range": {0: SETTING, 1: SETTING, 2: SETTING},
        "NonMaxSuppression": {3: SETTING, 4: SETTING},
        "Shape Size EyeLike RandomNormalLike RandomUniformLike": {0: SHAPE},
        "CastLike": {1: SHAPE},
        "Where": {1: FILL, 2: FILL},
        "Max Min": {0: FILL, 1: FILL},
        "Pow": {1: EXPONENT},
        "ScatterND ScatterElements": {0: INITIAL},
    }.items()
    for op_type in op_types.split()
}
_REARRANGING = {
    *COPYING,
    *("CastLike", "Concat", "DequantizeLinear", "QuantizeLinear", "SequenceAt", "SplitToSequence"),
}
MOVING = (*sorted(_REARRANGING), "Pad", "Resize")
LINEAR = ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose")
_NORMS = ("InstanceNormalization", "LayerNormalization", "LpNormalization", "MeanVarianceNormalization")
_DYNAMIC_QUANTIZATION = ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger")


def roles_of(constant: ir.Value, functions: Functions) -> set[str]:
    return {_role(node, index) for node, index in uses_of(constant, functions)}


def uses_of(constant: ir.Value, functions: Functions) -> Iterator[tuple[ir.Node, int]]:
    """Yield the inputs of operators at which the constant arrives, rearranged or not."""
    reached, seen = [constant], {constant}
    for value in reached:
        for node, index in value.uses():
            onward = _handed_on(node, index, functions)
            if not onward:
                yield node, index
            reached.extend(x for x in onward if x not in seen)
            seen.update(onward)


def reads_only_shape(node: ir.Node, index: int) -> bool:
    return _role(node, index) == SHAPE


def _handed_on(node: ir.Node, index: int, functions: Functions) -> list[ir.Value]:
    if node.op_type in _REARRANGING and (index == 0 or node.op_type == "Concat") and not _tests(node):
        return list(node.outputs)
    function = functions.get(node.op_identifier())
    return [] if function is None else list(function.inputs[index : index + 1])


def _tests(node: ir.Node) -> bool:
    return is_op(node, "Cast") and node.attributes.get_int("to") == ir.DataType.BOOL


def _role(node: ir.Node, index: int) -> str:
    if _tests(node):
        return MASK
    if is_op(node, "Add", "Mul") and len(node.inputs) == 2:
        other = origin_of(node.inputs[1 - index])
        if node.op_type == "Add":
            return BIAS if is_op(other, *LINEAR) else NORM if _scales_a_norm(other) else ADDEND
        return QUANTIZATION if is_op(other, *_DYNAMIC_QUANTIZATION) else NORM if _norms(other) else OPERAND
    if is_op(node, "Loop", "Scan"):
        return INITIAL
    if node.op_type.startswith(("QLinear", "QGemm")):
        return QUANTIZATION
    return _ROLES.get(node.op_type, {}).get(index, OPERAND)


def origin_of(value: ir.Value | None) -> ir.Node | None:
    """Return the operator that computed the entries of `value`."""
    return None if value is None else source_through(value, *REARRANGING).producer()


def _origins(node: ir.Node | None, *op_types: str) -> list[ir.Node | None]:
    return [origin_of(x) for x in node.inputs] if node is not None and is_op(node, *op_types) else []


def _norms(node: ir.Node | None) -> bool:
    """Return whether `node` ends a normalisation, also one spelled x / sqrt(v) or x * (1 / sqrt(v))."""
    near = _origins(node, "Div", "Mul")
    near += [origin for inverse in near for origin in _origins(inverse, "Div", "Reciprocal")]
    return is_op(node, *_NORMS) or any(is_op(origin, "Sqrt") for origin in near)


def _scales_a_norm(node: ir.Node | None) -> bool:
    return any(map(_norms, _origins(node, "Mul")))


def becomes_an_angle(constant: ir.Value, functions: Functions) -> bool:
    """Return whether a product with the constant goes into a sine or a cosine."""
    products = (node for node, _ in uses_of(constant, functions) if is_op(node, "Mul", *LINEAR))
    return any(is_op(node, "Sin", "Cos") for x in products for node, _ in uses_of(x.outputs[0], functions))
