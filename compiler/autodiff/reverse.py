"""Backward growth: backpropagation through one graph in reverse topological order, into a fresh graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.analysis.diagnostics import explaining_rule_failures
from onnx_autodiff.compiler.autodiff.activity import gradient_facts
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.guards import Guards, strong_zero, without_nan
from onnx_autodiff.compiler.autodiff.registry import MATCHERS, Composite, Rule, Selected, call
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.autodiff.summation import Contribution, Unselected, total, zeros
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.errors import AutodiffError, Unsupported
from onnx_autodiff.compiler.graph.graphs import captures, describe, operands, operator_name, prune, redirect
from onnx_autodiff.compiler.shapes.facts import facts_of, record
from onnx_autodiff.compiler.shapes.inference import attribute_values


@dataclass
class Backward:
    """A backward graph before it is connected to anything. Its ports are values that no node produces."""

    forward: ir.Graph
    graph: ir.Graph
    # One port for each tensor that was seeded, in order.
    seeds: list[ir.Value] = field(default_factory=list)
    # The ports for forward values, and for those of which only the shape is read.
    values: dict[ir.Value, ir.Value] = field(default_factory=dict)
    shapes: dict[ir.Value, ir.Value] = field(default_factory=dict)
    # One result for each required tensor. Where it is missing, the gradient is zero.
    gradients: dict[ir.Value, ir.Value] = field(default_factory=dict)
    # The forward tensors whose gradients are not the true derivative, on purpose.
    approximate: set[ir.Value] = field(default_factory=set)

    def port(self, value: ir.Value) -> ir.Value:
        if value not in self.values:
            self.values[value] = ir.Value(name=value.name)
            record(self.values[value], facts_of(value))
        return self.values[value]

    def prune(self) -> None:
        """Drop what no gradient needs, so that the ports that remain are exactly those that are read."""
        prune(self.graph, self.gradients.values())
        self.values = {value: port for value, port in self.values.items() if port.uses()}


def grow(
    context: Context,
    graph: ir.Graph,
    wrt: Sequence[ir.Value],
    of: Sequence[ir.Value],
    *,
    stopped: Collection[ir.Value] = (),
    sparse: Collection[ir.Value] = (),
) -> Backward:
    """Return the backward graph that gives the gradients of `wrt` for seeds at `of`.

    Those of `sparse` are left out if they are zero.
    """
    walk = _Walk(context, graph, wrt, context.activity.active(graph, wrt, of, stopped), stopped)
    walk.seed(of)
    for node in reversed(list(graph)):
        walk.visit(node)
    walk.finish(sparse)
    return walk.backward


def backpropagate(
    op: Builder,
    graph: ir.Graph,
    wrt: Sequence[ir.Value],
    seeds: Mapping[ir.Value, ir.Value],
    sparse: Collection[ir.Value],
) -> dict[ir.Value, Expr]:
    """Move `graph` and its backward graph to where `op` builds. What no gradient reads is pruned later."""
    assert isinstance(op.context, Context)
    backward = grow(op.context, graph, wrt, list(seeds), sparse=sparse)
    for port, seed in zip(backward.seeds, seeds.values(), strict=True):
        redirect(port, seed)
    for value, port in backward.values.items():
        redirect(port, value)
    for part in graph, backward.graph:
        for node in Builder(op.context, part).release():
            op.append(node, [facts_of(value) for value in node.outputs])
    return {value: op.wrap(gradient) for value, gradient in backward.gradients.items()}


class _Walk:
    def __init__(
        self,
        context: Context,
        graph: ir.Graph,
        wrt: Sequence[ir.Value],
        active: set[ir.Value],
        stopped: Collection[ir.Value],
    ) -> None:
        self.context, self.op = context, Builder(context)
        self.wrt, self.active, self.stopped = dict.fromkeys(wrt), active, stopped
        self.pinned = {*wrt, *stopped}
        self.backward, self.guards = Backward(graph, self.op.graph), Guards(context, graph, active)
        self.pending: dict[ir.Value, list[Contribution]] = defaultdict(list)
        # The forward tensor that each port is the value of, and that each gradient belongs to.
        self.counterparts: dict[ir.Value, ir.Value] = {}

    def read(self, value: ir.Value) -> Expr:
        facts = facts_of(value)
        if facts.constant is not None and facts.constant.dtype.kind in "biu":
            return replace(self.op.constant(facts.constant), source=value)
        port = self.backward.port(value)
        self.counterparts[port] = value
        return Expr(port, facts, self.op, value)

    def read_without_nan(self, value: ir.Value) -> Expr:
        """Return `value` with its masked NaN rows as zeros, for rules that sum over entries."""
        x = self.read(value)
        is_float = x.facts.dtype is not None and x.dtype.is_floating_point() and not x.facts.containers
        return without_nan(x) if is_float and value in self.guards.nan_rows else x

    def seed(self, of: Sequence[ir.Value]) -> None:
        graph = self.backward.forward
        unbounded = graph is not self.context.model.graph and self.context.has_singularity
        for value in of:
            seed = self.op.placeholder(f"{value.name}/seed", gradient_facts(value))
            self.backward.seeds.append(seed.value)
            self.pending[value].append(Contribution(seed, unbounded))
            self.counterparts[seed.value] = value
            if not facts_of(value).containers:
                self.op.offer_sizes(seed)
        for value in *captures(graph), *graph.inputs:
            self.op.offer_sizes(self.read(value))

    def visit(self, node: ir.Node) -> None:
        flowing = [value for value in node.outputs if value in self.active and value not in self.stopped]
        if not flowing or self.active.isdisjoint(operands(node)):
            return
        site = Site(self.context, self.op, node, self.read, self.active, unbounded=False)
        if any(value in self.pending for value in flowing):
            with self.op.serving(f"{node.name}/grad") as emitted:
                try:
                    with explaining_rule_failures(node, self.context.model.opset_imports):
                        self.differentiate(site, flowing)
                except Unsupported as error:
                    raise AutodiffError(f"Cannot differentiate {describe(node)}: {error}.") from error
            self.place(emitted, site.node)
        if site.approximate or not self.backward.approximate.isdisjoint(flowing):
            self.backward.approximate.update(operands(site.node))

    def differentiate(self, site: Site, flowing: Sequence[ir.Value]) -> None:
        composite = largest_composite(self.context, site.node, self.active, self.pinned)
        rule = composite.rule
        incoming = [self.gradient(value) if value in flowing else None for value in site.node.outputs]
        if not rule.multi_output and any(incoming[1:]):
            raise Unsupported("only its first output has a gradient rule")
        if not rule.elementwise:
            site.read = self.read_without_nan
            incoming = [part and replace(part.settled(), mask=None) for part in incoming]
        site.unbounded = any(part is not None and part.unbounded for part in incoming)
        gs = [None if part is None else part.gradient for part in incoming]
        inputs = [None if value is None else site.read(value) for value in composite.inputs]
        for x, result in call(
            rule.function, [site, gs if rule.multi_output else gs[0], *inputs], composite.keywords
        ):
            if x.source is not None and x.source in self.active:
                part = self.contribution(site, rule, incoming[0], result)
                part = _checked(part.summed_to(x) if rule.elementwise else part, x.source)
                self.counterparts.setdefault(part.gradient.value, x.source)
                self.pending[x.source].append(part)

    def contribution(
        self, site: Site, rule: Rule, incoming: Contribution | None, result: Expr | Selected
    ) -> Contribution:
        g, selection = result if isinstance(result, Selected) else (result, None)
        unbounded = (site.unbounded and not rule.reduces) or rule.singular(site.node)
        if incoming is None or not rule.elementwise:
            return Contribution(g, unbounded, selection)
        part = replace(incoming, gradient=g.shaped_as(incoming.gradient), unbounded=unbounded)
        is_singular = rule.singular(site.node) or site.node.outputs[0] in self.guards.non_finite
        if (is_singular or part.mask is not None) and not _scales_by_constants(g, incoming.gradient):
            if is_singular:
                part = replace(part, gradient=strong_zero(part.gradient, incoming.gradient))
            if part.mask is not None:
                part = replace(part, unselected=Unselected.ANYTHING)
        if selection is None:
            return part
        unselected = max(part.unselected, Unselected.ANYTHING if unbounded else Unselected.FINITE)
        return replace(
            part, mask=selection if part.mask is None else part.mask & selection, unselected=unselected
        )

    def gradient(self, value: ir.Value) -> Contribution | None:
        """Return the sum of what has reached `value`. Later calls give the same."""
        if value not in self.pending:
            return None
        with self.op.serving(f"{value.name}/grad") as emitted:
            result = total(self.pending[value], f"{value.name}/GradSum")
            self.pending[value] = [result.settled() if value in self.wrt else result]
        self.counterparts[result.gradient.value] = value
        self.place(emitted, _owner(value))
        return self.pending[value][0]

    def place(self, emitted: list[ir.Node], forward: ir.Node | None) -> None:
        if forward is not None:
            placement.inherit(emitted, forward, self.counterparts)
            if forward.device_configurations:
                placement.mirror(emitted, self.context.last_stages)

    def finish(self, sparse: Collection[ir.Value]) -> None:
        for value in self.wrt:
            found = self.gradient(value)
            if found is not None or value not in sparse:
                with self.op.serving(f"{value.name}/grad") as emitted:
                    g = zeros(self.read(value)) if found is None else found.gradient
                    result = self.op.copy(replace(g, facts=gradient_facts(value)))
                self.counterparts[result.value] = value
                self.place(emitted, _owner(value))
                self.backward.gradients[value] = result.value
        self.backward.prune()


def largest_composite(
    context: Context, last: ir.Node, active: Collection[ir.Value], pinned: Collection[ir.Value]
) -> Composite:
    """Return a composite that ends in `last` and hides no `pinned` value, or else the node by itself."""

    def can_skip(composite: Composite) -> bool:
        inside = {value for node in composite.nodes if node is not last for value in node.outputs}
        read = {value for node in composite.nodes for value in node.inputs if value in active}
        return (
            not any(value in pinned for value in inside)
            and read <= inside.union(composite.inputs)
            and not any(operator_name(node) in context.supplied for node in composite.nodes)
        )

    for matcher in MATCHERS.get(operator_name(last), ()):
        if (composite := matcher(last)) is not None and can_skip(composite):
            return composite
    rule = context.rule_for(last)
    if rule is None:
        raise Unsupported("it has no gradient rule")
    return Composite(rule, last.inputs, [last], attribute_values(last))


def _owner(value: ir.Value) -> ir.Node | None:
    """Return the node on whose device a tensor lives: its producer or, if it has none, its first reader."""
    return value.producer() or next((use.node for use in value.uses()), None)


def _checked(part: Contribution, value: ir.Value) -> Contribution:
    """Return `part`, once it is seen to have the type and shape of the gradient of `value`."""
    got, wanted = part.gradient.facts, gradient_facts(value)
    if got.contradicts(wanted):
        raise Unsupported(
            f"its gradient for '{value.name}' is {got}, and should be {wanted}. If it is not a supplied "
            "one, either the model's shapes are inconsistent or this is a bug in onnx-autodiff"
        )
    facts = replace(
        wanted, dtype=wanted.dtype or got.dtype, shape=got.shape if wanted.shape is None else wanted.shape
    )
    return replace(part, gradient=replace(part.gradient, facts=facts, source=None))


def _scales_by_constants(result: Expr, g: Expr) -> bool:
    """Return whether `result` comes from `g` and finite constants alone, and so is finite wherever `g` is."""
    pending = [result.value]
    while pending:
        value = pending.pop()
        facts, producer = facts_of(value), value.producer()
        if value is g.value or facts.dtype == ir.DataType.BOOL:
            continue
        if facts.constant is not None and np.isfinite(facts.constant).all() and facts.constant.all():
            continue
        if producer is None or producer.op_type not in ("Mul", "Div", "Neg", "Cast"):
            return False
        pending.extend(operands(producer))
    return True
