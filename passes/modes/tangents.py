"""Forward mode: a walk in topological order that puts each node's JVP right after it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.analysis.diagnostics import explaining_rule_failures
from onnx_autodiff.compiler.autodiff.activity import gradient_facts
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.guards import Guards, without_nan
from onnx_autodiff.compiler.autodiff.registry import RULES, Composite, call
from onnx_autodiff.compiler.autodiff.reverse import largest_composite
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.autodiff.summation import add, zeros
from onnx_autodiff.compiler.build.cloning import Cloner
from onnx_autodiff.compiler.build.expr import Builder, Expr, widened
from onnx_autodiff.compiler.errors import AutodiffError, Unsupported
from onnx_autodiff.compiler.graph.graphs import describe, is_op, operands, operator_name, prune, redirect
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import Selection
from onnx_autodiff.passes.modes.bodies import Tangents, carry_tangents
from onnx_autodiff.passes.modes.linear import linear_tangents
from onnx_autodiff.passes.modes.shapes import dependents
from onnx_autodiff.passes.modes.transposition import elementwise_tangent, transposed_tangents
from onnx_autodiff.rules.common.surrogates import STRAIGHT_THROUGH

# Their slope is infinite only where their result is too.
_POLES = ("Atanh", "Div", "Log", "Reciprocal")


def push_forward(
    context: Context, selection: Selection, given: Tangents, *, apart: bool = False
) -> tuple[dict[ir.Value, Expr], set[ir.Value]]:
    """Return the tangents of `selection.of`, and those of `selection.wrt` that pass through an estimate.

    With `apart`, no forward value depends on a tangent: a branch or a loop gets a copy that carries them.
    """
    graph, stopped = context.model.graph, set(selection.stopped)
    # What computes the given tangents may come too late in the graph, until that is sorted again.
    op = Builder(context, graph, prefix="tangent")
    ports = {x: op.placeholder("tangent", gradient_facts(x)) for x in given}
    walk = _Walk(context, graph, ports, selection.of, stopped, apart=apart)
    found = walk.run()
    results = {y: op.copy(found[y] if y in found else zeros(op.wrap(y))) for y in selection.of}
    for x, port in ports.items():
        redirect(port.value, given[x].value)
    graph.sort()
    return results, context.activity.useful(graph, walk.estimated, stopped).intersection(selection.wrt)


class _Walk:
    def __init__(
        self,
        context: Context,
        graph: ir.Graph,
        given: Tangents,
        of: Sequence[ir.Value],
        stopped: Collection[ir.Value] = (),
        *,
        apart: bool = False,
    ) -> None:
        self.context, self.graph, self.of, self.stopped, self.apart = context, graph, of, stopped, apart
        self.op = Builder(context)
        self.tangents = {x: replace(t, op=self.op) for x, t in given.items()}
        self.active = context.activity.active(graph, given, of, stopped)
        self.guards = Guards(context, graph, self.active)
        # The values whose tangents may be infinite where they are finite themselves.
        self.unbounded: set[ir.Value] = set()
        # The operands of the nodes whose rules are estimates, and the seeds that transposition left behind.
        self.estimated: list[ir.Value] = []
        self.seeds: list[ir.Value] = []

    def run(self) -> Tangents:
        kept = list(self.graph)
        for node, outputs, composite in self.plan():
            with self.op.serving(f"{node.name}/tangent") as emitted:
                try:
                    with explaining_rule_failures(node, self.context.model.opset_imports):
                        node = self.visit(node, outputs, composite)
                except Unsupported as error:
                    raise AutodiffError(f"Cannot differentiate {describe(node)}: {error}.") from error
            node.append(self.op.release())
            placement.inherit(emitted, node, {})
        found = {y: self.tangents[y] for y in self.of if y in self.tangents}
        if self.seeds:
            wanted = [*(y for node in kept for y in node.outputs), *(t.value for t in found.values())]
            prune(self.graph, [*wanted, *self.active])
            dependents(self.context, self.graph, self.seeds)
        return found

    def plan(self) -> list[tuple[ir.Node, list[ir.Value], Composite | None]]:
        """Return the nodes whose tangents are needed. Those inside a composite often are not."""
        needed, steps = set(self.of), []
        pinned = {*self.tangents, *self.stopped}
        for node in reversed(self.graph):
            outputs = [y for y in node.outputs if y in needed and y in self.active and y not in self.stopped]
            if outputs and not self.active.isdisjoint(operands(node)):
                has_bodies = bool(self.context.transparent_bodies(node))
                composite = None if has_bodies else largest_composite(self.context, node, self.active, pinned)
                needed.update(operands(node) if composite is None else filter(None, composite.inputs))
                steps.append((node, outputs, composite))
        return steps[::-1]

    def visit(self, node: ir.Node, outputs: list[ir.Value], composite: Composite | None) -> ir.Node:
        """Record the tangents of `outputs`, and return the node after which they are computed."""
        read = operands(node) if composite is None else list(filter(None, composite.inputs))
        moving = {x: self.tangents[x] for x in read if x in self.tangents and x in self.active}
        if not moving:
            return node
        site = Site(self.context, self.op, node, self.read, moving, not self.unbounded.isdisjoint(read))
        if composite is None:
            node, found = self.through_bodies(site, moving, outputs)
            is_unbounded = site.unbounded or self.context.has_singularity
        else:
            found = self.through_rule(site, composite, moving, outputs)
            is_unbounded = (site.unbounded and not composite.rule.reduces) or _is_steep(node, composite)
        self.estimated += list(moving) * site.approximate
        for y in (y for y in outputs if y in found):
            t = self.op.wrap(found[y].value)
            t = replace(t, facts=replace(gradient_facts(y), dtype=t.facts.dtype))
            if y in self.guards.non_finite and not t.facts.containers and not facts_of(y).quantized:
                wide = widened(self.op.wrap(y))
                t = self.op.where(self.op.IsNaN(wide - wide), 0, t).shaped_as(t)
            self.tangents[y] = add([self.tangents[y], t], f"{y.name}/tangent") if y in self.tangents else t
            self.unbounded.update([y] * is_unbounded)
        return node

    def read(self, value: ir.Value) -> Expr:
        return Expr(value, facts_of(value), self.op, value)

    def read_without_nan(self, value: ir.Value) -> Expr:
        return without_nan(self.read(value)) if value in self.guards.nan_rows else self.read(value)

    def through_rule(
        self, s: Site, composite: Composite, moving: Tangents, outputs: list[ir.Value]
    ) -> Mapping[ir.Value, Expr]:
        node, rule = s.node, composite.rule
        is_plain = len(composite.nodes) == 1 and rule is RULES.get(operator_name(node))
        has_nan_rows = not self.guards.nan_rows.isdisjoint(node.inputs)
        if is_plain and not (has_nan_rows and rule.reduces):
            if (results := linear_tangents(self.op, node, moving)) is not None:
                return dict(zip(node.outputs, results, strict=True))
            if rule.surrogate is not None:
                return self.through_surrogate(s, composite, moving)
        if rule.elementwise and not facts_of(outputs[0]).containers:
            is_steep = _is_steep(node, composite) or not self.guards.non_finite.isdisjoint(node.inputs)
            t = elementwise_tangent(s, composite, moving, is_steep=is_steep)
            return {} if t is None else {node.outputs[0]: t}
        s.read = self.read_without_nan
        found, seeds = transposed_tangents(s, composite, moving, outputs)
        self.seeds += seeds
        return found

    def through_surrogate(self, s: Site, composite: Composite, moving: Tangents) -> Mapping[ir.Value, Expr]:
        """The formula may hold a loop, which transposition would tape."""
        rule, inputs = composite.rule, [None if x is None else self.read(x) for x in composite.inputs]
        assert rule.surrogate is not None
        if rule.rounds(s.node):
            self.context.warn(STRAIGHT_THROUGH, s.node)
        with self.op.scope("surrogate") as graph:
            built = call(rule.surrogate, [self.op, s.node, *inputs], composite.keywords)
        pairs = zip(s.node.outputs, [built] if isinstance(built, Expr) else built, strict=False)
        results = {y: x.value for y, x in pairs if y in self.active}
        found = self.inside(s, graph, moving, list(results.values()))
        self.op.graph.extend(Builder(self.context, graph).release())
        return {y: found[x] for y, x in results.items() if x in found}

    def through_bodies(
        self, s: Site, moving: Tangents, outputs: list[ir.Value]
    ) -> tuple[ir.Node, Mapping[ir.Value, Expr]]:
        node, own = s.node, dict(zip(outputs, outputs, strict=True))
        if not is_op(node, "If", "Loop", "Scan"):
            raise Unsupported("forward mode inlines a call, and one with a side effect has to stay")
        if self.apart:
            # By this name the check finds the copies of a branch, to force them together.
            names = self.context.node_names
            cloner = Cloner(
                rename=self.context.names.fresh, rename_node=lambda name: names.fresh(f"{name}/with_tangents")
            )
            s.node.append(node := cloner.node(node))
            own = {y: cloner.copies[y] for y in outputs}
        node, found = carry_tangents(
            self.op, node, moving, list(own.values()), lambda *task: self.inside(s, *task)
        )
        return node, {y: found[x] for y, x in own.items() if x in found}

    def inside(self, s: Site, graph: ir.Graph, given: Tangents, of: Sequence[ir.Value]) -> Tangents:
        walk = _Walk(self.context, graph, given, of)
        walk.unbounded.update(given if s.unbounded else ())
        found = walk.run()
        s.approximate |= bool(walk.estimated)
        return found


def _is_steep(node: ir.Node, composite: Composite) -> bool:
    """Return whether the slope can be infinite where the result is finite."""
    return composite.rule.singular(node) and not is_op(node, *_POLES)
