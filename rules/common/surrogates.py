"""Operators that are differentiated as a formula that stands in for them, while the forward node stays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.registry import Function, Grads, call, vjp
from onnx_autodiff.compiler.autodiff.reverse import backpropagate
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Expr

STRAIGHT_THROUGH = "Quantization is differentiated by a straight-through estimate, which ignores its rounding"


def surrogate(
    *names: str, rounds: Callable[[ir.Node], bool] = lambda _: False
) -> Callable[[Function], Function]:
    """Register `formula(op, node, *inputs, **attributes)`, written like a decomposition.

    It may use only operators that have rules. `rounds` says whether it leaves out a rounding of the node.
    """

    def register(formula: Function) -> Function:
        def rule(s: Site, gs: Sequence[Expr | None], *inputs: Expr | None, **attributes: Any) -> Grads:
            if rounds(s.node):
                s.context.warn(STRAIGHT_THROUGH, s.node)
            with s.op.scope("surrogate") as graph:
                results = call(formula, [s.op, s.node, *inputs], attributes)
            outputs = [results] if isinstance(results, Expr) else results
            seeds = {y.value: g.value for y, g in zip(outputs, gs, strict=False) if g is not None}
            yield from pull_back(s, graph, {x.value: x for x in inputs if s.needs(x)}, seeds)

        vjp(*names, multi_output=True, surrogate=formula, rounds=rounds)(rule)
        return formula

    return register


def pull_back(
    s: Site, graph: ir.Graph, wanted: dict[ir.Value, Expr], seeds: dict[ir.Value, ir.Value]
) -> Grads:
    """Emit `graph` and its backward graph, and yield what reaches the `wanted` inputs."""
    for value, gradient in backpropagate(s.op, graph, list(wanted), seeds, sparse=wanted).items():
        yield wanted[value], gradient
