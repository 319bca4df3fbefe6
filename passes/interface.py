"""Puts the training model's inputs in order, and writes its manifest."""

from __future__ import annotations

from onnx_autodiff.compiler import manifest
from onnx_autodiff.passes.job import Job


def finish_interface(job: Job) -> None:
    for model in job.models:
        graph = model.graph
        graph.inputs[:] = sorted(graph.inputs, key=lambda value: value.is_initializer())
        for value in graph.inputs if job.options.weights == "inputs" else ():
            if value.is_initializer() and value.name and value.const_value is not None:
                job.defaults[value.name] = value.const_value
                del graph.initializers[value.name]
        model.metadata_props[manifest.KEY] = job.manifest.to_json()
