"""What `--accumulate` needs besides the update: each mean's own gradient, and a way to close a window early.

A window's mean divides by the window's count, which no run knows before the last. So means whose counts are
not in a fixed proportion cannot share a backward pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.residuals import splice, stitch
from onnx_autodiff.compiler.autodiff.reverse import Backward, grow
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.build.extract import extract
from onnx_autodiff.compiler.graph.graphs import operands
from onnx_autodiff.compiler.graph.op_sets import source_through
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import dynamic_part
from onnx_autodiff.passes.base.results import Closing, LossPart, LossTerm, Objective
from onnx_autodiff.training.optimizers.update import Update, Updates


def loss_parts(context: Context, objective: Objective) -> list[LossPart]:
    """Return the loss's terms, grouped by what they count. Each of several groups gets a backward graph."""
    if context.options.accumulate == 1:
        return [LossPart(None)]
    graph, wrt, stopped = context.model.graph, objective.selection.wrt, set(objective.selection.stopped)
    varied = context.activity.varied(graph, wrt, stopped)
    groups: dict[Hashable, list[LossTerm]] = defaultdict(list)
    for term in objective.loss.terms:
        if term.value in varied:
            groups[None if term.count is None else _proportion(term.count)].append(term)
    if len(groups) < 2:
        return [LossPart(next((terms[0].count for terms in groups.values()), None))]
    seeded = [[term.value for term in terms] for terms in groups.values()]
    useful = [context.activity.useful(graph, of, stopped) for of in seeded]
    useful[0] |= set(wrt).difference(*useful)  # Unused weights have state too.
    return [
        LossPart(terms[0].count, grow(context, graph, [w for w in wrt if w in reached], of, stopped=stopped))
        for terms, of, reached in zip(groups.values(), seeded, useful, strict=True)
    ]


def _has_fixed_bounds(node: ir.Node) -> bool:
    return all(facts_of(x).constant is not None for x in operands(node)[1:])


def _proportion(count: ir.Value) -> Hashable:
    """The same for counts that are provably in a fixed proportion. A Max only keeps a count from 0."""
    count = source_through(count, "Max", "Cast", "Identity", when=_has_fixed_bounds)
    facts = facts_of(count)
    if facts.constant is not None:
        return dynamic_part(1)
    return dynamic_part(facts.entries[0]) if facts.entries else count


def stitch_part(context: Context, backward: Backward, loss_scale: Expr | None) -> dict[ir.Value, ir.Value]:
    """Join a part's backward graph to the model, and return its gradient for each weight."""
    stitch(context, backward, "add-fwd-outputs", shape_suffices=lambda _: False, barriers=True)
    op = Builder(context, context.model.graph, prefix="accumulation")
    seed = op.constant(1.0) if loss_scale is None else op.wrap(loss_scale.value)
    ports = {port: op.wrap(value) for value, port in backward.values.items()}
    ports |= {port: seed.cast(op.wrap(port).dtype) for port in backward.seeds}
    gradients = {w: g.value for w, g in splice(op, backward, ports).items()}
    for w, g in gradients.items():
        g.name = context.names.fresh(f"{w.name}_grad")
    return gradients


def closing_model(context: Context, update: Update, updates: Updates, weights: Collection[Expr]) -> Closing:
    """Return the update alone, cut off where this run has joined the window, which becomes its input."""
    assert update.is_due is not None
    counters = [update.scalars[role] for role in ("step", "skipped") if role in update.scalars]
    updated = [*(x for x in updates if x in weights), *counters]
    given = [update.is_due.value, *(total.value for total in update.window.values())]
    model = extract(context.model, "closing", given, [updates[x].value for x in updated])
    graph = model.graph
    for port in graph.inputs:
        graph.initializers.pop(port.name or "", None)
        port.const_value = None
    is_due = graph.inputs.pop(0)
    is_due.const_value = ir.tensor(True)
    graph.register_initializer(is_due)
    for port, state in zip(graph.inputs, update.window, strict=False):
        port.name = state.value.name
    model.functions.clear()
    return Closing(model, [x.value.name or "" for x in updated])
