"""The forward-only model that measures a run: dropout off, statistics frozen, and the state fed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import declare
from onnx_autodiff.passes.adapting.modes import set_modes
from onnx_autodiff.passes.cleanup import clean_up
from onnx_autodiff.passes.growth import grow_backward
from onnx_autodiff.passes.job import Job
from onnx_autodiff.passes.kernels import fill_kernel_gaps
from onnx_autodiff.passes.pipeline import PASSES
from onnx_autodiff.passes.steps.draws import Keys, key_draws


@dataclass(frozen=True)
class Evaluation:
    """A model, and the names of its outputs. All are scalars."""

    model: ir.Model
    keys: Keys
    loss: str
    # What the loss is a mean over, if that is known.
    weight: str | None
    # For each loss over classes, its right predictions and its counted labels.
    accuracy: list[tuple[str, str]]


def build_evaluation(source: Source, options: Options, state: Collection[str]) -> Evaluation:
    """From a freshly loaded `source`, and the options and the state inputs of its training model."""
    job = Job(source, replace(options, replicated=False))
    for run in PASSES.values():
        if run is grow_backward:
            break
        if run is set_modes:  # Only now, so that merged statistics are split as they were for training.
            job.options = replace(job.options, dropout="off", batch_norm="frozen")
        run(job)
    graph = job.model.graph
    graph.inputs.extend(
        [x for name, x in graph.initializers.items() if name in state and not x.is_graph_input()]
    )
    graph.outputs[:] = [value for value in graph.outputs if value.name == job.manifest.loss]
    op = Builder(job.context, graph, prefix="evaluation")

    def exposed(value: ir.Value) -> str:
        copy = op.copy(op.wrap(value))
        graph.outputs.append(declare(copy.value, copy.facts))
        return str(copy.value.name)

    weight = next((exposed(term.count) for term in job.loss_terms if term.count is not None), None)
    accuracy = [(exposed(right), exposed(counted)) for right, counted in job.accuracy]
    fill_kernel_gaps(job)
    clean_up(job)
    return Evaluation(job.model, key_draws(job), job.manifest.loss, weight, accuracy)
