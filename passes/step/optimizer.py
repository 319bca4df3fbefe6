"""Turns the gradient outputs into an update of the weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import FLOAT, Builder, Expr
from onnx_autodiff.compiler.graph.graphs import redirect
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import Gradients, Objective, TrainingModel
from onnx_autodiff.passes.step.accumulation import closing_model, stitch_part
from onnx_autodiff.training.losses.prediction import LEAST_COUNT
from onnx_autodiff.training.optimizers.update import Flags, Part, Recipe, Update, summed


@dataclass(frozen=True)
class AttachedUpdate:
    # Each input that carries over between steps, with its next value.
    state: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    # All that it reads of a run: replicas average the gradients, and add up the counts.
    gradients: Sequence[ir.Value] = ()
    counts: Sequence[ir.Value] = ()


def attach_optimizer(
    training: TrainingModel, objective: Objective, plan: Gradients, lr_scales: Mapping[ir.Value, float]
) -> tuple[TrainingModel, AttachedUpdate]:
    """Return the model with the update in place of its gradient outputs, and what that update reads."""
    context, options, graph = training.context, training.options, training.model.graph
    backward = plan.backward
    if options.optimizer is None:
        return training, AttachedUpdate()
    op = Builder(context, graph, prefix="optimizer")
    recipe = Recipe.parse(options.optimizer, options.clip_norm, options.accumulate)
    has_float16 = any(facts_of(value).dtype == ir.DataType.FLOAT16 for value in backward.gradients)
    has_float16 |= options.precision == "float16"
    update = Update(op, recipe, has_float16, set(objective.undecayed), lr_scales)
    if update.loss_scale is not None:
        _scale_seed(context, backward.seeds[0], update.loss_scale)
    exposed = set(backward.gradients.values())
    graph.outputs[:] = [value for value in graph.outputs if value not in exposed]
    grown = [
        backward.gradients
        if part.backward is None
        else stitch_part(context, part.backward, update.loss_scale)
        for part in plan.parts
    ]

    existing, weights = len(graph), {w: op.wrap(w) for w in backward.gradients}
    parts = [
        Part(
            {weights[w]: _unscaled(context, update, w, g) for w, g in gradients.items()},
            None
            if part.count is None
            else _count(context, op.Max(op.wrap(part.count), LEAST_COUNT), "counted"),
        )
        for part, gradients in zip(plan.parts, grown, strict=True)
    ]
    uses = {
        weights[w]: _count(context, op.wrap(flag).cast(FLOAT), f"{w.name}_reached")
        for w, flag in plan.reached.items()
    }
    updates = update(list(weights.values()), parts, {w: count > 0 for w, count in uses.items()})
    applied = {w: summed([x.gradients[w] for x in parts if w in x.gradients]) for w in weights.values()}
    for node in list(graph)[existing:]:
        node.meta["update"] = True
    counts = [x.value for x in (*(part.count for part in parts), *uses.values()) if x is not None]
    manifest = replace(
        training.manifest,
        gradients={},
        learning_rate=_name(update.learning_rate),
        applied={_name(w): _name(g) for w, g in applied.items()},
        update=_description(update, objective.undecayed, parts, uses),
    )
    kept = [*training.kept, *(g.value for g in applied.values()), *counts]
    closing = None if update.is_due is None else closing_model(context, update, updates, applied.keys())
    state = {now.value: following.value for now, following in updates.items()}
    attached = AttachedUpdate(state, [g.value for part in parts for g in part.gradients.values()], counts)
    return replace(training, manifest=manifest, kept=kept, closing=closing), attached


def _name(x: Expr) -> str:
    return x.value.name or ""


def _unscaled(context: Context, update: Update, weight: ir.Value, gradient: ir.Value) -> Expr:
    result = update.unscaled(update.op.wrap(gradient))
    if result.value is not gradient:
        result.value.name = context.names.fresh(f"{weight.name}_wide_grad")
    return result


def _count(context: Context, x: Expr, name: str) -> Expr:
    """`x` as a scalar with a name of its own, which replicas add up."""
    count = x.op.copy(x.reshape([]))
    count.value.name = context.names.fresh(name)
    return count


def _description(
    update: Update, undecayed: Sequence[ir.Value], parts: list[Part], uses: Flags
) -> dict[str, Any]:
    recipe, scales = update.recipe, {w.name: factor for w, factor in update.lr_scales.items()}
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
        "undecayed": [w.name for w in undecayed],
        "counts": [None if part.count is None else _name(part.count) for part in parts],
        "reached": {_name(w): _name(count) for w, count in uses.items()},
    } | ({"lr_scales": scales} if scales else {})


def _scale_seed(context: Context, seed: ir.Value, scale: Expr) -> None:
    op, producer = Builder(context, prefix="optimizer"), seed.producer()
    assert producer is not None
    ones = op.wrap(seed)
    redirect(seed, op.wrap(scale.value).cast(ones.dtype).reshape_as(ones).value)
    producer.append(op.release())
