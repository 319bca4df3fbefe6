"""Turns the gradient outputs into an update of the weights."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.expr import FLOAT, Expr
from onnx_autodiff.compiler.graphs import redirect
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.job import Job, UpdatePlan
from onnx_autodiff.passes.steps.accumulation import closing_model, loss_parts, stitch_part
from onnx_autodiff.passes.steps.decay import is_matrix
from onnx_autodiff.passes.steps.reached import reached_weights
from onnx_autodiff.training.prediction import LEAST_COUNT
from onnx_autodiff.training.update import Flags, Part, Recipe, Update, add_up


def choose_objective(job: Job) -> None:
    """Without a loss, an optimizer minimises the one scalar that is seeded."""
    options, selection = job.options, job.selection
    if options.optimizer is None:
        return
    # Roles are read now, before any layer is rewritten.
    if Recipe.parse(options.optimizer).settings["decay"] == "matrices":
        job.plan.undecayed = [w for w in selection.wrt if not is_matrix(w, job.model.functions)]
    for value in selection.wrt:
        if not value.is_graph_input():
            raise AutodiffError(
                f"'{value.name}' is computed, so an optimizer cannot update it. Take it out of --wrt."
            )
        if not (value.is_initializer() or options.wrt):
            raise AutodiffError(
                f"The model has no weight to update. To update an input, use --wrt '{value.name}'."
            )
    if job.manifest.loss:
        return
    objective, *others = selection.of
    shape = facts_of(objective).static_shape
    if others or shape is None or math.prod(shape) != 1:
        found = ", ".join(f"'{value.name}' is {facts_of(value)}" for value in selection.of)
        raise AutodiffError(
            f"An optimizer minimises one scalar, but {found}. Add a --loss, or name one with --of."
        )
    job.manifest.loss = objective.name or ""
    if not objective.is_graph_output():
        job.model.graph.outputs.append(declare(objective, facts_of(objective)))


def plan_update(job: Job) -> None:
    """Runs between growth and stitching, while the top graph holds the forward pass alone."""
    if job.options.optimizer is None:
        return
    if job.options.accumulate > 1:
        job.plan.parts = loss_parts(job)
    job.plan.reached = reached_weights(job)


def attach_optimizer(job: Job) -> None:
    options, graph, backward, plan = job.options, job.model.graph, job.grown, job.plan
    if options.optimizer is None or backward is None:
        return
    op = Builder(job.context, graph, prefix="optimizer")
    recipe = Recipe.parse(options.optimizer, options.clip_norm, options.accumulate)
    halves = any(facts_of(value).dtype == ir.DataType.FLOAT16 for value in backward.gradients)
    update = Update(op, recipe, halves, set(plan.undecayed))
    if update.loss_scale is not None:
        _scale_seed(job, backward.seeds[0], update.loss_scale)
    exposed = set(backward.gradients.values())
    graph.outputs[:] = [value for value in graph.outputs if value not in exposed]
    grown = [
        backward.gradients if part.backward is None else stitch_part(job, part.backward, update.loss_scale)
        for part in plan.parts
    ]

    existing, weights = len(graph), {w: op.wrap(w) for w in backward.gradients}
    parts = [
        Part(
            {weights[w]: _unscaled(job, update, w, g) for w, g in gradients.items()},
            None if part.count is None else _count(job, op.Max(op.wrap(part.count), LEAST_COUNT), "counted"),
        )
        for part, gradients in zip(plan.parts, grown, strict=True)
    ]
    uses = {
        weights[w]: _count(job, op.wrap(flag).cast(FLOAT), f"{w.name}_reached")
        for w, flag in plan.reached.items()
    }
    updates = update(list(weights.values()), parts, {w: count > 0 for w, count in uses.items()})
    job.state = {now.value: following.value for now, following in updates.items()} | job.state
    applied = {w: add_up([x.gradients[w] for x in parts if w in x.gradients]) for w in weights.values()}
    for node in list(graph)[existing:]:
        node.meta["update"] = True
    plan.gradients = [g.value for part in parts for g in part.gradients.values()]
    job.pinned += [*(g.value for g in applied.values()), *plan.counts]
    job.manifest.applied = {_name(w): _name(g) for w, g in applied.items()}
    job.manifest.gradients, job.manifest.learning_rate = {}, _name(update.learning_rate)
    job.manifest.update = _description(update, plan, parts, uses)
    if update.is_due is not None:
        job.closing = closing_model(job, update, updates)


def _name(x: Expr) -> str:
    return x.value.name or ""


def _unscaled(job: Job, update: Update, weight: ir.Value, gradient: ir.Value) -> Expr:
    result = update.unscaled(update.op.wrap(gradient))
    if result.value is not gradient:
        result.value.name = job.context.names.fresh(f"{weight.name}_wide_grad")
    return result


def _count(job: Job, x: Expr, name: str) -> Expr:
    """`x` as a scalar with a name of its own, which replicas add up."""
    count = x.op.copy(x.reshape([]))
    count.value.name = job.context.names.fresh(name)
    job.plan.counts.append(count.value)
    return count


def _description(update: Update, plan: UpdatePlan, parts: list[Part], uses: Flags) -> dict[str, Any]:
    recipe = update.recipe
    slots: dict[str, dict[str, str]] = {}
    for (w, role), slot in update.slots.items():
        slots.setdefault(_name(w), {})[role] = _name(slot)
    return {
        "optimizer": recipe.name,
        "settings": dict(recipe.settings),
        "clip_norm": recipe.clip_norm,
        "accumulate": recipe.accumulate,
        "scalars": {role: _name(x) for role, x in update.scalars.items()},
        "slots": slots,
        "undecayed": [w.name for w in plan.undecayed],
        "counts": [None if part.count is None else _name(part.count) for part in parts],
        "reached": {_name(w): _name(count) for w, count in uses.items()},
    }


def _scale_seed(job: Job, seed: ir.Value, scale: Expr) -> None:
    op, producer = Builder(job.context, prefix="optimizer"), seed.producer()
    assert producer is not None
    ones = op.wrap(seed)
    redirect(seed, op.wrap(scale.value).cast(ones.dtype).reshape_as(ones).value)
    producer.append(op.release())
