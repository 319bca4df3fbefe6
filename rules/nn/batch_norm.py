"""BatchNormalization, with running statistics and with those of the batch."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Composite, Grads, Rule, composite, decomposition, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Builder, Expr, prod, widened
from onnx_autodiff.compiler.build.pattern import Part, Pattern, Tensor, formula, ops
from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.rules.common.blocked_sums import block_length
from onnx_autodiff.rules.nn.norm import channel_sum, per_channel

_MARK = "scales a centred batch"


def is_frozen(node: ir.Node) -> bool:
    return is_op(node, "BatchNormalization") and not node.attributes.get_int("training_mode", 0)


def frozen_coefficients(op: Builder, node: ir.Node) -> tuple[Expr, Expr]:
    """What a frozen node multiplies each channel by, and what it then adds, in float32."""
    scale, bias, mean, variance = (
        op.wrap(x).cast(ir.DataType.FLOAT) for x in node.inputs[1:] if x is not None
    )
    gain = scale / op.Sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return gain, bias - mean * gain


@vjp("BatchNormalization", reduces=True)
def frozen_batch_norm(
    s: Site,
    g: Expr,
    x: Expr,
    scale: Expr,
    bias: Expr,
    mean: Expr,
    variance: Expr,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Grads:
    wide = widened(g)
    inverse = s.op.Reciprocal(s.op.Sqrt(variance.cast(wide.dtype) + epsilon))
    gain = scale.cast(wide.dtype) * inverse
    total = channel_sum(wide)
    # Centred before the sum, which would otherwise cancel against a large mean.
    g_scale = channel_sum(wide * (widened(x) - per_channel(mean, wide))) * inverse
    yield x, (wide * per_channel(gain, wide)).cast(x.dtype)
    yield scale, g_scale.cast(scale.dtype)
    yield bias, total.cast(bias.dtype)
    yield mean, -(total * gain).cast(mean.dtype)
    yield variance, (-0.5 * g_scale * gain * inverse).cast(variance.dtype)


@decomposition("BatchNormalization")
def training_batch_norm(
    op: Builder,
    node: ir.Node,
    x: Expr,
    scale: Expr,
    bias: Expr,
    mean: Expr,
    variance: Expr,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Expr] | None:
    """onnxruntime's kernel overwrites the running statistics that it is given, so it cannot stay."""
    if not training_mode:
        return None
    wide = widened(x)
    batch_mean = channel_sum(wide) / _count(wide)
    centred = op.Sub(wide, per_channel(batch_mean, wide))
    batch_variance = _channel_dot(centred, centred) / _count(wide)
    gain = op.Div(per_channel(scale, wide), op.Sqrt(per_channel(batch_variance + epsilon, wide)))
    scaled = op.Mul(centred, gain)
    if (product := scaled.value.producer()) is not None:
        product.meta[_MARK] = True
    return [
        (scaled + per_channel(bias, wide)).cast(x.dtype),
        mean * momentum + batch_mean.cast(mean.dtype) * (1 - momentum),
        variance * momentum + batch_variance.cast(variance.dtype) * (1 - momentum),
    ]


def _count(x: Expr) -> Expr:
    return x.op.tensor(prod([x.shape[0], *x.shape[2:]]), x.dtype)


def _channel_dot(a: Expr, b: Expr) -> Expr:
    if a.rank == 3 and a.shape[0] == 1 and (block := block_length(a.op.size_of(a.shape[2]))):
        # Each channel is one long run, and a matrix product sums its blocks without writing the terms.
        channels, blocks = a.shape[1], a.shape[2] // block
        dots = a.reshape([channels * blocks, 1, block]) @ b.reshape([channels * blocks, block, 1])
        return dots.reshape([channels, blocks]).sum(1)
    return channel_sum(a * b)


def _through_the_batch(
    s: Site, g: Expr, x: Expr, scale: Expr, centred: Expr, gain: Expr, deviation: Expr
) -> Grads:
    g_scale = per_channel(_channel_dot(g, centred), x) / deviation
    yield scale, g_scale.sum_to(scale)
    if s.needs(x):
        slope = g_scale / (deviation * _count(x))
        # `centred` sums to the mean's rounding error. A large input to the layer before would magnify it.
        level = (per_channel(channel_sum(g), x) - slope * per_channel(channel_sum(centred), x)) / _count(x)
        yield x, (g - centred * slope - level) * gain


@formula
def _scaled(x: Tensor, mean: Tensor, scale: Tensor, deviation: Tensor, centred: Part, gain: Part) -> Pattern:
    return centred(x - mean) * gain(ops.Div(scale, deviation))


@composite("Mul")
def scaled_batch(node: ir.Node) -> Composite | None:
    """The product that `training_batch_norm` marked, with the statistics that went into it."""
    if _MARK not in node.meta or (found := _scaled.match(node.outputs[0])) is None:
        return None
    inputs = [found[name] for name in ("x", "scale", "centred", "gain", "deviation")]
    return Composite(Rule(_through_the_batch, reduces=True), inputs, _nodes_between(inputs[:2], node))


def _nodes_between(inputs: list[ir.Value], last: ir.Node) -> list[ir.Node]:
    nodes = [last]
    for node in nodes:
        floats = (x for x in node.inputs if x and x not in inputs and facts_of(x).dtype != ir.DataType.INT64)
        nodes += [found for x in floats if (found := x.producer()) is not None and found not in nodes]
    return nodes
