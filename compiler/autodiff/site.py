"""What a rule sees of the node that it differentiates."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeGuard

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.placement import shard_like
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of, input_facts, record


@dataclass
class Site:
    """The first argument of every rule: the forward node, and a builder for the backward graph."""

    context: Context
    op: Builder
    node: ir.Node
    # Any forward value, as the backward graph reads it.
    read: Callable[[ir.Value], Expr]
    active: Collection[ir.Value]
    # Whether the incoming gradient may hold infinity or NaN where the true result is finite.
    unbounded: bool
    # Whether this node's contributions depart from the true derivative on purpose.
    approximate: bool = False

    @property
    def y(self) -> Expr:
        return self.output(0)

    def output(self, index: int, facts: Facts | None = None) -> Expr:
        """Return an output of the forward node, which gains it if it was left out.

        `facts` replace inference.
        """
        node = self.node
        node.resize_outputs(max(index + 1, len(node.outputs)))
        for value in node.outputs:
            value.name = value.name or ""
        wanted = node.outputs[index]
        if not wanted.name:
            wanted.name = self.context.names.fresh(f"{node.name}/output_{index}")
            record(wanted, facts or self.context.inference.node(node, input_facts(node))[index])
        return self.read(wanted)

    def saved(self, index: int, inside: ir.Value, facts: Facts) -> Expr:
        """Return the output through which the node's graph hands out its value `inside`."""
        result = self.output(index, facts)
        output = self.node.outputs[index]
        if self.context.is_generated(output):
            output.meta["saves"] = inside.meta.get("saves", inside)
        if facts.rank == facts_of(inside).rank:
            shard_like(self.node, output, inside)
        return result

    def needs(self, x: Expr | None) -> TypeGuard[Expr]:
        """Return whether a gradient for this input is wanted. One that is yielded anyway is dropped."""
        return x is not None and x.source in self.active

    def mask(self, g: Expr, where: Expr) -> Expr:
        """Return `g` where the mask holds and 0 elsewhere, by multiplication unless `g` may be infinite."""
        return self.op.where(where, g, 0) if self.unbounded else g * where.cast(g.dtype)

    def treat_as_constant(self, x: Expr | None, reason: str) -> None:
        """Treat a float input as a constant, and warn if a gradient was wanted for it."""
        if self.needs(x):
            self.estimate(f"{self.node.op_type} passes no gradient back: {reason}")

    def estimate(self, message: str) -> None:
        """Report that the contributions are not the true derivative, so that the check skips them."""
        self.approximate = True
        self.context.warn(message, self.node)
