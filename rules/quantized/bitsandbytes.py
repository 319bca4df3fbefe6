"""MatMulBnb4, whose weights are 4-bit codes into one of bitsandbytes' two tables, scaled block by block."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import FLOAT, INT32, Builder, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.common.surrogates import surrogate

_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4_NEGATIVE = -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004
_NF4_POSITIVE = 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1
# What each code stands for, by quant_type.
_LEVELS = {0: np.r_[_FP4_MAGNITUDES, -_FP4_MAGNITUDES], 1: np.r_[_NF4_NEGATIVE, 0, _NF4_POSITIVE]}


@surrogate("com.microsoft::MatMulBnb4")
def matmul_bnb4(
    op: Builder,
    node: ir.Node,
    a: Expr,
    packed: Expr,
    absmax: Expr,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Expr:
    if quant_type not in _LEVELS:
        raise Unsupported(f"its quant_type is {quant_type}; quantize it to FP4 (0) or NF4 (1)")
    if not transB:
        raise Unsupported("with transB=0, onnxruntime departs from the schema; quantize the transpose")
    # A byte holds two codes, the first in its upper half.
    pairs = op.constant(_LEVELS[quant_type][np.stack(np.divmod(np.arange(256), 16), 1)], FLOAT)
    # Blocks run on across the ends of rows, and only the last can be short.
    blocks = -(-N * K // block_size)
    missing = blocks * block_size // 2 - (N * K + 1) // 2
    whole = op.Pad(packed.reshape([-1]), [0, missing]) if missing else packed
    levels = pairs.take(whole.cast(INT32)).reshape([blocks, block_size])
    weight = levels * absmax.cast(FLOAT).reshape([blocks, 1])
    if blocks * block_size > N * K:
        weight = weight.reshape([-1]).slice(0, 0, N * K)
    return a @ weight.reshape([N, K]).cast(a.dtype).mT
