"""A mixture of experts and its gradient, each as a Loop in which an expert sees only its own tokens.

The gradient computes each expert again, so it keeps no tape, and one expert at a time is unpacked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Function, Grads, call, vjp
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import Builder, Expr, prod, widened
from onnx_autodiff.rules.common.surrogates import STRAIGHT_THROUGH, pull_back
from onnx_autodiff.rules.tensor.index import scatter_slices

# Gives one expert's part of a tensor whose first axis runs over the experts.
Own = Callable[[Expr], Expr]


@dataclass(frozen=True)
class Mixture:
    x: Expr
    # What the gates are computed from.
    scores: Expr
    # From the scores to the gates, [tokens, experts]. An expert takes the tokens whose gate is positive.
    gates: Callable[[Expr], Expr]
    # The tensors of which each expert has a part.
    parameters: Sequence[Expr | None]
    # From some tokens to one expert's results for them.
    expert: Callable[[Expr, Own], Expr]

    def own(self, index: Expr) -> dict[ir.Value, Expr]:
        return {x.value: widened(x.take(index)) for x in self.parameters if x is not None}

    def term(self, tokens: Expr, gate: Expr, own: dict[ir.Value, Expr]) -> Expr:
        return self.expert(tokens, lambda x: own[x.value]).shaped_as(tokens) * gate.unsqueeze(1)


def mixture(name: str, rounds: Callable[[ir.Node], bool] = lambda _: False) -> Callable[[Function], Function]:
    """Register `describe(node, *inputs, **attributes)`, which returns a node's `Mixture`."""

    def register(describe: Function) -> Function:
        def formula(op: Builder, node: ir.Node, *inputs: Expr | None, **attributes: Any) -> Expr:
            return _mixed(call(describe, [node, *inputs], attributes))

        def rule(s: Site, g: Expr, *inputs: Expr | None, **attributes: Any) -> Grads:
            if rounds(s.node):
                s.context.warn(STRAIGHT_THROUGH, s.node)
            yield from _gradients(s, call(describe, [s.node, *inputs], attributes), g)

        vjp(name, surrogate=formula, rounds=rounds)(rule)
        return describe

    return register


def _mixed(layer: Mixture) -> Expr:
    op, tokens, gates = layer.x.op, _as_rows(layer.x), layer.gates(layer.scores)

    def step(index: Expr, totals: list[Expr]) -> control_flow.Step:
        rows, gate = _routed(gates, index)
        return [_added(totals[0], rows, layer.term(tokens.take(rows), gate, layer.own(index)))], []

    (total,), _ = control_flow.loop(op, gates.shape[1], [op.zeros_like(tokens)], step)
    return total.reshape_as(layer.x).cast(layer.x.dtype)


def _gradients(s: Site, layer: Mixture, g: Expr) -> Grads:
    op, tokens, seeds, gates = s.op, _as_rows(layer.x), _as_rows(g), layer.gates(layer.scores)
    trained = list({x.value: x for x in layer.parameters if s.needs(x)}.values())

    def step(index: Expr, totals: list[Expr]) -> control_flow.Step:
        (rows, gate), own = _routed(gates, index), layer.own(index)
        seen = tokens.take(rows)
        wrt = [seen, gate, *(own[x.value] for x in trained)]
        d_seen, d_gate, *d_own = _vjp(s, lambda: layer.term(seen, gate, own), wrt, seeds.take(rows))
        column = _added(op.full(gates.shape[:1], 0, gates.dtype), rows, d_gate)
        return [_added(totals[0], rows, d_seen)], [column, *d_own]

    (d_tokens,), (columns, *stacks) = control_flow.loop(op, gates.shape[1], [op.zeros_like(tokens)], step)
    for x, gradient in zip([layer.x, *trained], [d_tokens, *stacks], strict=True):
        yield x, gradient.reshape_as(x).cast(x.dtype)
    if s.needs(layer.scores):
        # A copy, because a scope would share the gates that are already there.
        scores = op.copy(layer.scores)
        yield layer.scores, _vjp(s, lambda: layer.gates(scores), [scores], columns.mT.shaped_as(gates))[0]


def _vjp(s: Site, formula: Callable[[], Expr], wrt: Sequence[Expr], seed: Expr) -> list[Expr]:
    with s.op.scope("formula") as graph:
        y = formula()
    found = pull_back(s, graph, {x.value: x for x in wrt}, {y.value: seed.value})
    gradients = {x.value: gradient for x, gradient in found if isinstance(gradient, Expr)}
    return [gradients[x.value].shaped_as(x) for x in wrt]


def _as_rows(x: Expr) -> Expr:
    return widened(x).reshape([prod(x.shape[:-1]), x.shape[-1]])


def _routed(gates: Expr, index: Expr) -> tuple[Expr, Expr]:
    """Return an expert's tokens, and their gates."""
    column = gates.take(index, 1)
    rows = gates.op.NonZero(column > 0).squeeze(0)
    return rows, column.take(rows)


def _added(total: Expr, rows: Expr, terms: Expr) -> Expr:
    return scatter_slices(total, rows, terms, 0).shaped_as(total)
