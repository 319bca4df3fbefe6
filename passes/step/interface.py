"""The training model's state outputs, the order of its inputs, and its manifest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler import manifest
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import TrainingModel


def expose_state(training: TrainingModel, state: Mapping[ir.Value, ir.Value]) -> TrainingModel:
    """Return the model with an output for the next value of each input of `state`."""
    graph, names = training.model.graph, {}
    op = Builder(training.context, graph, prefix="state")
    for current, following in state.items():
        output = op.copy(op.wrap(following)).value
        output.name = names[current.name or ""] = training.context.names.fresh(f"{current.name}_next")
        output.type, output.shape = current.type, current.shape
        graph.outputs.append(output)
    return replace(training, manifest=replace(training.manifest, state=names))


def finish_interface(training: TrainingModel) -> dict[str, ir.TensorProtocol]:
    """Return the default values that `--weights inputs` takes out of the models."""
    defaults = {}
    _isolate_stale_ranks(training)
    for model in training.models:
        graph = model.graph
        graph.inputs[:] = sorted(graph.inputs, key=lambda value: value.is_initializer())
        for value in graph.inputs if training.options.weights == "inputs" else ():
            if value.is_initializer() and value.name and value.const_value is not None:
                defaults[value.name] = value.const_value
                del graph.initializers[value.name]
        model.metadata_props[manifest.KEY] = training.manifest.to_json()
    return defaults


def _isolate_stale_ranks(training: TrainingModel) -> None:
    """An output whose rank varies keeps its declaration, but on a copy that nothing reads.

    onnx's checker wants the declaration, and onnxruntime would fold a Shape node by it.
    """
    graph = training.model.graph
    op, copies = Builder(training.context, graph, prefix="output"), {}
    for value in dict.fromkeys(graph.outputs):
        if facts_of(value).rank_varies and value.shape is not None and value.uses():
            copy = copies[value] = op.copy(op.wrap(value)).value
            value.name, copy.name = copy.name, value.name
            copy.type, copy.shape, value.shape = value.type, value.shape, None
    graph.outputs[:] = [copies.get(value, value) for value in graph.outputs]
