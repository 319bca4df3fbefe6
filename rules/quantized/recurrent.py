"""DynamicQuantizeLSTM, as the LSTM that it approximates. The kernel rounds its input and its states."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.rules.common.surrogates import surrogate
from onnx_autodiff.rules.nn.recurrent import recurrent
from onnx_autodiff.rules.quantized.affine import dequantize
from onnx_autodiff.rules.quantized.operators import always


@surrogate("com.microsoft::DynamicQuantizeLSTM", rounds=always)
def dynamic_quantize_lstm(
    op: Builder,
    node: ir.Node,
    x: Expr,
    w: Expr,
    r: Expr,
    b: Expr | None,
    lengths: Expr | None,
    initial_h: Expr | None,
    initial_c: Expr | None,
    peepholes: Expr | None,
    w_scale: Expr,
    w_zero: Expr,
    r_scale: Expr,
    r_zero: Expr,
    **attributes: Any,
) -> list[Expr]:
    weights = _real(w, w_scale, w_zero), _real(r, r_scale, r_zero)
    lstm = ir.Node("", "LSTM", [])
    return recurrent(op, lstm, x, *weights, b, lengths, initial_h, initial_c, peepholes, **attributes)


def _real(codes: Expr, scale: Expr, zero_point: Expr) -> Expr:
    """Return a weight as LSTM takes it. Its parameters are for each direction, or for each output of it."""
    scale, zero_point = (x.unsqueeze(range(1, 4 - x.rank)) for x in (scale, zero_point))
    return dequantize(codes, scale, zero_point).mT
