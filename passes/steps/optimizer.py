"""Turns the gradient outputs into an update of the weights."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.expr import Expr
from onnx_autodiff.compiler.graphs import redirect
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.job import Job
from onnx_autodiff.training.update import Recipe, Update


def choose_objective(job: Job) -> None:
    """Without a loss, an optimizer minimises the one scalar that is seeded."""
    options, selection = job.options, job.selection
    if options.optimizer is None:
        return
    Recipe.parse(options.optimizer)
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


def attach_optimizer(job: Job) -> None:
    options, graph, backward, manifest = job.options, job.model.graph, job.grown, job.manifest
    if options.optimizer is None or backward is None:
        return
    op, existing = Builder(job.context, graph, prefix="optimizer"), len(graph)
    recipe = Recipe.parse(options.optimizer, options.clip_norm, options.accumulate)
    halves = any(facts_of(value).dtype == ir.DataType.FLOAT16 for value in backward.gradients)
    update = Update(op, recipe, halves)
    if update.loss_scale is not None:
        _scale_seed(job, backward.seeds[0], update.loss_scale)

    exposed = set(backward.gradients.values())
    graph.outputs[:] = [value for value in graph.outputs if value not in exposed]
    gradients = {op.wrap(w): update.unscaled(op.wrap(g)) for w, g in backward.gradients.items()}
    for w, g in gradients.items():
        if g.value not in exposed:
            g.value.name = job.context.names.fresh(f"{w.value.name}_wide_grad")
    job.state = {now.value: following.value for now, following in update(gradients).items()} | job.state
    for node in list(graph)[existing:]:
        node.meta["update"] = True
    job.pinned += [g.value for g in gradients.values()]
    manifest.applied = {w.value.name or "": g.value.name or "" for w, g in gradients.items()}
    manifest.gradients, manifest.learning_rate = {}, update.learning_rate.value.name or ""


def _scale_seed(job: Job, seed: ir.Value, scale: Expr) -> None:
    op, producer = Builder(job.context, prefix="optimizer"), seed.producer()
    assert producer is not None
    ones = op.wrap(seed)
    redirect(seed, op.wrap(scale.value).cast(ones.dtype).reshape_as(ones).value)
    producer.append(op.release())
