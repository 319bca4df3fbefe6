"""Masked pooling: one vector for each example from its tokens, whichever side is padded, from opset 11."""

from __future__ import annotations

import re

import onnx_ir as ir

from onnx_autodiff.compiler.build.expr import Expr

_ATTENTION_MASK = re.compile(r"((attention|attn|input)_)?mask", re.IGNORECASE)
# Before these opsets, the axes are an attribute.
_AXES_AS_INPUT = {"ReduceSum": 13, "ReduceMean": 18}


def pooled(x: Expr, kept: Expr | None, pool: str) -> Expr:
    """Return `x` without axis 1: the mean, the first or the last of the tokens that are `kept`."""
    if kept is not None:
        return _over_tokens("ReduceSum", x * pooling_weights(kept.cast(x.dtype), pool))
    return _over_tokens("ReduceMean", x) if pool == "mean" else x.take(0 if pool == "first" else -1, axis=1)


def pooling_weights(kept: Expr, pool: str) -> Expr:
    """Return each token's weight, from floats that are 1 or 0. An example without tokens gets zeros."""
    op = kept.op
    if pool == "mean":
        return kept / op.Max(_over_tokens("ReduceSum", kept, keepdims=True), 1)
    return kept * op.CumSum(kept, 1, reverse=1 if pool == "last" else None).equals(1).cast(kept.dtype)


def mask_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [x for x in graph.inputs if "mask" in str(x.name).lower() and not x.is_initializer()]


def is_attention_mask(mask: ir.Value) -> bool:
    """Return whether its name says that it is nonzero at the tokens that count, unlike a padding mask."""
    return _ATTENTION_MASK.fullmatch(str(mask.name)) is not None


def _over_tokens(op_type: str, x: Expr, keepdims: bool = False) -> Expr:
    if x.op.opset < _AXES_AS_INPUT[op_type]:
        return x.op.emit(op_type, x, axes=[1], keepdims=keepdims)
    return x.reduce(op_type, 1, keepdims)
