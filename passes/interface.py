"""The training model's state outputs, the order of its inputs, and its manifest."""

from __future__ import annotations

from onnx_autodiff.compiler import manifest
from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.job import Job


def expose_state(job: Job) -> None:
    graph = job.model.graph
    op = Builder(job.context, graph, prefix="state")
    for current, following in job.state.items():
        output = op.copy(op.wrap(following)).value
        output.name = job.manifest.state[current.name or ""] = job.context.names.fresh(f"{current.name}_next")
        output.type, output.shape = current.type, current.shape
        graph.outputs.append(output)


def finish_interface(job: Job) -> None:
    _isolate_stale_ranks(job)
    for model in job.models:
        graph = model.graph
        graph.inputs[:] = sorted(graph.inputs, key=lambda value: value.is_initializer())
        for value in graph.inputs if job.options.weights == "inputs" else ():
            if value.is_initializer() and value.name and value.const_value is not None:
                job.defaults[value.name] = value.const_value
                del graph.initializers[value.name]
        model.metadata_props[manifest.KEY] = job.manifest.to_json()


def _isolate_stale_ranks(job: Job) -> None:
    """An output whose rank varies keeps its declaration, but on a copy that nothing reads.

    onnx's checker wants the declaration, and onnxruntime would fold a Shape node by it.
    """
    graph = job.model.graph
    op, copies = Builder(job.context, graph, prefix="output"), {}
    for value in dict.fromkeys(graph.outputs):
        if facts_of(value).rank_varies and value.shape is not None and value.uses():
            copy = copies[value] = op.copy(op.wrap(value)).value
            value.name, copy.name = copy.name, value.name
            copy.type, copy.shape, value.shape = value.type, value.shape, None
    graph.outputs[:] = [copies.get(value, value) for value in graph.outputs]
