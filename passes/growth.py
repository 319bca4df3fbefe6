"""Backward growth and gradient summation for the top graph, and through it for every graph that it runs."""

from __future__ import annotations

from onnx_autodiff.compiler.reverse import grow
from onnx_autodiff.passes.job import Job


def grow_backward(job: Job) -> None:
    selection, manifest, names = job.selection, job.manifest, job.context.names
    # The interface picks its names first.
    seeded = [] if manifest.loss else selection.of
    manifest.seeds = {x.name or "": names.fresh(f"{x.name}_grad") for x in seeded}
    manifest.gradients = {x.name or "": names.fresh(f"{x.name}_grad") for x in selection.wrt}
    job.grown = grow(
        job.context, job.model.graph, selection.wrt, selection.of, stopped=set(selection.stopped)
    )
    manifest.stopped = [value.name or "" for value in selection.stopped]
    manifest.estimated = [value.name or "" for value in selection.wrt if value in job.grown.approximate]
    manifest.ties = job.options.ties
