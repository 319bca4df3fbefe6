"""Replaces random operators by a hash of fed keys, so that a step draws the same whenever it is repeated.

onnxruntime's generators restart with each session and cannot be set, so a resumed run could not follow them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_autodiff.compiler.analysis.effects import RANDOM_OPERATORS, Effects
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import FLOAT, INT64, Builder, Expr
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.graph.graphs import all_nodes, is_op, prepend, rewire, subgraphs
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Array, Facts, declare

UINT32 = ir.DataType.UINT32
# The multipliers of MurmurHash3's finalizer, and the golden ratio's.
_MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)
_BITS = 23  # With one more for the half step, these are exact in float32.


@dataclass(frozen=True)
class Keys:
    """The input that takes the keys, and its number of rows. Without rows, the model has no such input."""

    name: str = ""
    rows: int = 0

    def feeds(self, *entropy: int) -> dict[str, Array]:
        if not self.rows:
            return {}
        words = np.random.SeedSequence(entropy).generate_state(2 * self.rows)
        return {self.name: words.reshape(self.rows, 2)}


def use_stateless_rng(model: ir.Model, warn: Callable[[str], None]) -> Keys:
    """Rewrite a finished model, and return its input of RNG keys: a row for each random operator."""
    effects = Effects(model.functions)
    if not effects.of_graph(model.graph).random:
        return Keys()
    if any(effects.of_graph(function.graph).random for function in model.functions.values()):
        InlinePass()(model)  # Each call needs its own keys.
    if any(node.domain and node.op_type in RANDOM_OPERATORS for node in all_nodes(model)):
        warn("An operator outside the standard draws random numbers, which --seed cannot fix.")
    rewriter = _Rewriter(Context(model, Options()))
    rewriter.visit(model.graph, [])
    if not rewriter.rows:
        return Keys()
    model.graph.inputs.append(declare(rewriter.keys, Facts(UINT32, (rewriter.rows, 2))))
    return Keys(rewriter.keys.name or "", rewriter.rows)


class _Rewriter:
    def __init__(self, context: Context) -> None:
        self._context, self.rows = context, 0
        self.keys = ir.Value(name=context.names.fresh("random_keys"))

    def visit(self, graph: ir.Graph, counters: Sequence[ir.Value]) -> None:
        """`counters` holds the iteration number of each loop around `graph`."""
        for node in [node for node in graph if self._context.effects.of_node(node).random]:
            if not node.domain and node.op_type in _REPLACEMENTS:
                self._replace(node, counters)
            for body in subgraphs(node):
                if is_op(node, "Scan"):
                    self._count_iterations(node, body)
                self.visit(body, [*counters, body.inputs[0]] if is_op(node, "Loop", "Scan") else counters)

    def _replace(self, node: ir.Node, counters: Sequence[ir.Value]) -> None:
        op = Builder(self._context, prefix="draw")

        def uniform(shape: Expr) -> Expr:
            key = op.wrap(self.keys).take(self.rows)
            self.rows += 1
            for counter in counters:
                key = _scramble(key + op.wrap(counter).reshape([]).cast(UINT32), op.constant(1, UINT32))
            positions = op.arange(op.ReduceProd(shape, keepdims=0)).cast(UINT32)
            bits = _shifted(_scramble(positions + key.take(0), key.take(1)), 32 - _BITS)
            return ((bits.cast(FLOAT) + 0.5) * 2.0**-_BITS).reshape(shape)

        inputs = [None if value is None else op.wrap(value) for value in node.inputs]
        substitute(op, node, _REPLACEMENTS[node.op_type](_Sampler(op, node, uniform), *inputs))

    def _count_iterations(self, scan: ir.Node, body: ir.Graph) -> None:
        """Give a Scan's body what a Loop's has: the iteration number as its first input."""
        inner, outer, scalar = Builder(self._context), Builder(self._context), Facts(INT64, ())
        counter, zero = inner.placeholder("iteration", scalar), outer.constant(0)
        body.inputs.insert(0, declare(counter.value, scalar))
        body.outputs.insert(0, declare((counter + 1).value, scalar))
        prepend(body, inner.release())
        scan.prepend(outer.release())
        rewire(
            scan, [zero.value, *scan.inputs], [outer.placeholder("iterations", scalar).value, *scan.outputs]
        )


def _shifted(x: Expr, bits: int) -> Expr:
    return x.op.BitShift(x, x.op.constant(bits, UINT32), direction="RIGHT")


def _scramble(x: Expr, salt: Expr) -> Expr:
    """A bijection on uint32 whose high bits look independent of `x`."""
    op = x.op
    first, second, third = (op.constant(number, UINT32) for number in _MULTIPLIERS)
    x = x * first
    x = (op.BitwiseXor(x, _shifted(x, 16)) + salt) * second
    return op.BitwiseXor(x, _shifted(x, 13)) * third


@dataclass(frozen=True)
class _Sampler:
    op: Builder
    node: ir.Node
    # Fresh float32 numbers of a given shape, strictly between 0 and 1.
    uniform: Callable[[Expr], Expr]

    def setting(self, name: str, default: float) -> float:
        return self.node.attributes.get_float(name, default)

    def shape(self, like: Expr | None) -> Expr:
        given = self.node.attributes.get_ints("shape", ())
        return self.op.constant(list(given), INT64) if like is None else self.op.Shape(like)

    def typed(self, x: Expr, like: Expr | None, default: ir.DataType = FLOAT) -> list[Expr]:
        if like is not None and "dtype" not in self.node.attributes:
            return [self.op.CastLike(x, like)]
        return [x.cast(ir.DataType(self.node.attributes.get_int("dtype", default)))]


def _dropout(d: _Sampler, x: Expr, ratio: Expr | None, training: Expr) -> list[Expr]:
    dropped = (training.cast(FLOAT) * (0.5 if ratio is None else ratio.cast(FLOAT))).reshape([])
    kept = d.uniform(d.shape(x)) > dropped
    return [x * d.op.CastLike(kept.cast(FLOAT) * (1 / (1 - dropped)), x), kept]


def _uniform(d: _Sampler, like: Expr | None = None) -> list[Expr]:
    low, high = d.setting("low", 0.0), d.setting("high", 1.0)
    return d.typed(d.uniform(d.shape(like)) * (high - low) + low, like)


def _normal(d: _Sampler, like: Expr | None = None) -> list[Expr]:
    """By the Box-Muller transform."""
    radius = d.op.Sqrt(-2 * d.op.Log(d.uniform(d.shape(like))))
    standard = radius * d.op.Cos(d.uniform(d.shape(like)) * math.tau)
    return d.typed(standard * d.setting("scale", 1.0) + d.setting("mean", 0.0), like)


def _bernoulli(d: _Sampler, probability: Expr) -> list[Expr]:
    return d.typed(d.uniform(d.shape(probability)) < probability.cast(FLOAT), probability)


def _multinomial(d: _Sampler, logits: Expr) -> list[Expr]:
    """By the Gumbel-max trick."""
    op, rows = d.op, logits.cast(FLOAT).unsqueeze(1)
    shape = op.Shape(rows) * op.constant([1, d.node.attributes.get_int("sample_size", 1), 1])
    noisy = rows - op.Log(-op.Log(d.uniform(shape)))
    return d.typed(op.ArgMax(noisy, axis=2, keepdims=0), None, ir.DataType.INT32)


_REPLACEMENTS: dict[str, Callable[..., list[Expr]]] = {
    "Dropout": _dropout,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
}
