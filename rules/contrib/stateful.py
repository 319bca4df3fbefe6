"""The layers that hybrid language models have in the place of attention, each with a state of fixed size."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import decomposition
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import Builder, Dim, Expr, prod, widened
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.rules.common.surrogates import surrogate
from onnx_autodiff.rules.contrib.fused import quick_gelu
from onnx_autodiff.rules.nn.cells import with_shape

_PLAIN_CONV = {
    "ndim": 1,
    "state_channels_last": -1,
    **dict.fromkeys(("state_window", "state_length", "state_update_capacity"), 0),
    **dict.fromkeys(("input_channels", "input_channel_offset"), 0),
}


@decomposition("com.microsoft::CausalConvWithState")
def causal_conv(
    op: Builder,
    node: ir.Node,
    x: Expr,
    w: Expr,
    bias: Expr | None = None,
    past: Expr | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    **others: Any,
) -> list[Expr]:
    if unusual := [name for name, value in others.items() if value != _PLAIN_CONV.get(name)]:
        raise Unsupported(f"its attribute {unusual[0]} is not covered; build the model for the CPU")
    if activation not in ("none", "silu", "swish"):
        raise Unsupported(f"its activation {activation} is not covered; use none or silu")
    channels, _, taps = w.shape
    if not isinstance(channels, int):
        raise Unsupported("its number of channels is not fixed; declare its weight's shape in the model")
    batch, remembered = x.shape[0], (taps - 1) * dilation

    def by_channel(given: Expr) -> Expr:
        return given.reshape([*given.shape[:2], channels]).mT if channels_last else given

    def as_given(found: Expr) -> Expr:
        return found.mT.reshape([batch, found.shape[2], *x.shape[2:]]) if channels_last else found

    before = op.full([batch, channels, remembered], 0, x.dtype) if past is None else by_channel(past)
    history = op.concat([before, by_channel(x)], 2)
    y = op.Conv(history, w, bias, group=channels, dilations=[dilation]).shaped_as(by_channel(x))
    y = y if activation == "none" else quick_gelu(op, node, y, alpha=1)
    return [as_given(y), as_given(history.slice(2, y.shape[2]))]


@decomposition("com.microsoft::LinearAttentionGate")
def linear_attention_gate(
    op: Builder, node: ir.Node, a: Expr, bias: Expr, scale: Expr, b: Expr | None = None
) -> list[Expr | None]:
    return [(scale * op.Softplus(widened(a) + bias)).cast(a.dtype), None if b is None else op.Sigmoid(b)]


# The forward pass keeps the kernel, so that only the layer being differentiated holds a state for each token.
@surrogate("com.microsoft::LinearAttention")
def linear_attention(
    op: Builder,
    node: ir.Node,
    query: Expr,
    key: Expr,
    value: Expr,
    past: Expr | None = None,
    decay: Expr | None = None,
    beta: Expr | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Expr]:
    if state_window or update_rule not in ("linear", "gated", "delta", "gated_delta"):
        raise Unsupported("its state_window or update_rule is not covered; build the model for the CPU")
    (batch, length, _), heads = query.shape, kv_num_heads
    size, value_size = query.shape[2] // q_num_heads, value.shape[2] // heads
    readers = max(q_num_heads // heads, 1)

    def by_head(x: Expr, count: Dim, *rest: Dim) -> Expr:
        """Return `x` as [time, batch, heads, *rest], where neighbouring heads may share one of `count`."""
        split = widened(x).reshape([batch, length, count, *rest]).move_axis(1, 0)
        shared = split if count == heads else split.take(op.arange(heads) * count // heads, 2)
        return with_shape(shared, length, batch, heads, *rest)

    scanned = {
        "query": by_head(query, q_num_heads // readers, readers, size),
        "key": by_head(key, key.shape[2] // size, 1, size),
        "value": by_head(value, heads, 1, value_size),
    }
    if "gated" in update_rule:
        given = _required(decay, "decay", update_rule)
        scanned["kept"] = op.Exp(by_head(given, heads, given.shape[2] // heads, 1))
    if "delta" in update_rule:
        given = _required(beta, "beta", update_rule)
        scanned["rate"] = by_head(given, given.shape[2], 1, 1)

    def step(states: list[Expr], slices: list[Expr]) -> control_flow.Step:
        now = dict(zip(scanned, slices, strict=True))
        state = (states[0] * now.get("kept", 1)).shaped_as(states[0])
        written = now["rate"] * (now["value"] - now["key"] @ state) if "rate" in now else now["value"]
        state = state + now["key"].mT @ written
        return [state], [now["query"] @ state]

    shape = [batch, heads, size, value_size]
    start = op.full(shape, 0, widened(query).dtype) if past is None else with_shape(widened(past), *shape)
    (present,), (read,) = control_flow.scan(op, [start], list(scanned.values()), step)
    y = read.move_axis(0, 1).reshape([batch, length, prod([heads, readers, value_size])])
    y = y * scale if scale else y / op.Sqrt(op.tensor(size, y.dtype))
    return [y.cast(query.dtype), present.cast((query if past is None else past).dtype)]


def _required(x: Expr | None, name: str, update_rule: str) -> Expr:
    if x is None:
        raise Unsupported(f"its update_rule {update_rule} needs the input {name}")
    return x
