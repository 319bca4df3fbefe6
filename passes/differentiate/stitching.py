"""Stitching for the top graph: its backward graph joins the same model, or becomes a model of its own."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import gradient_facts
from onnx_autodiff.compiler.autodiff.budget import choose_recomputed
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.residuals import (
    SAVING_STRATEGIES,
    reads_only_shape,
    shape_facts,
    splice,
    stitch,
)
from onnx_autodiff.compiler.autodiff.reverse import Backward
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.graph.graphs import defined, operands, prepend
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.shapes.axes import ANY_RANK
from onnx_autodiff.compiler.shapes.facts import Facts, declare, facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, is_named, name_of
from onnx_autodiff.passes.base.results import Gradients, Objective, Selection, TrainingModel


def stitch_backward(context: Context, objective: Objective, gradients: Gradients) -> TrainingModel:
    """Return the training model, with the seeds as inputs and the gradients as outputs."""
    selection, backward = objective.selection, gradients.backward
    training = forward_only(context, objective)
    if not objective.scalar:
        _take_seeds_of_any_rank(context, selection, backward)
    if context.options.memory_budget is not None:
        _meet_budget(context, selection, backward)
    estimated = [value.name or "" for value in selection.wrt if value in backward.approximate]
    manifest = replace(
        training.manifest, seeds=gradients.seed_names, gradients=gradients.gradient_names, estimated=estimated
    )
    training = replace(training, manifest=manifest)
    if context.options.split:
        return _split(training, selection, backward)
    _join(context, backward)
    _expose(training, selection, backward, context.model.graph)
    return training


def forward_only(context: Context, objective: Objective) -> TrainingModel:
    """Return the model before it has any derivative, with the tensors that its manifest will name."""
    selection, loss = objective.selection, objective.loss
    for value in context.model.graph.outputs:
        if not facts_of(value).rank_varies:
            _declare_like(value, value, facts_of(value))
    manifest = Manifest(
        shaping=context.options.shaping if context.options.optimizer else {},
        targets=loss.targets,
        loss=objective.scalar,
        losses=loss.expectations,
        stopped=[value.name or "" for value in selection.stopped],
        ties=context.options.ties,
        mixed_precision=context.options.precision == "float16",
    )
    return TrainingModel(context, manifest, [*selection.tensors, *loss.predictions, *objective.counts])


def _take_seeds_of_any_rank(context: Context, selection: Selection, backward: Backward) -> None:
    """Declare the seed of a tensor whose rank varies as a scalar, and expand it to the tensor's shape.

    onnx's checker wants a shape for every input, and onnxruntime takes any tensor for a declared scalar.
    """
    op = Builder(context, prefix="seed")
    for index, (value, seed) in enumerate(zip(selection.of, backward.seeds, strict=True)):
        facts = gradient_facts(value)
        if facts.rank_varies and not facts.containers:
            given, shape = op.placeholder("seed", facts), op.Shape(op.wrap(backward.port(value)))
            op.append(ir.Node("", "Expand", [given.value, shape.value], outputs=[seed]), [facts])
            backward.seeds[index] = given.value
    prepend(backward.graph, op.release())


def saved_activations(context: Context, backward: Backward) -> list[ir.Value]:
    """Return what the backward graph reads of the values that the forward graph computes from its data."""
    graph, origin = context.model.graph, context.effects.origin
    read = {origin(value) for value, port in backward.values.items() if not reads_only_shape(port)}
    from_data = {value for value in graph.inputs if not value.is_initializer()}
    for node in graph:
        if not from_data.isdisjoint(operands(node)) or context.effects.of_node(node):
            from_data.update(node.outputs)
    produced = (value for node in graph for value in node.outputs if not value.is_graph_output())
    return [
        value for value in produced if value in read and value in from_data and facts_of(value).data is None
    ]


def _meet_budget(context: Context, selection: Selection, backward: Backward) -> None:
    active = selection.active(context)
    for value in choose_recomputed(context, saved_activations(context, backward), active):
        if value in active and not value.is_graph_output():
            context.overrides.setdefault(value.name or "", False)


def _join(context: Context, backward: Backward) -> None:
    graph = context.model.graph
    stitch(context, backward, "add-fwd-outputs", shape_suffices=lambda _: False, barriers=True)
    op = Builder(context, graph)
    splice(op, backward, {port: op.wrap(value) for value, port in backward.values.items()})


def _split(training: TrainingModel, selection: Selection, backward: Backward) -> TrainingModel:
    forward, context, manifest = training.model.graph, training.context, training.manifest
    saves = context.options.stitch in SAVING_STRATEGIES

    def can_be_saved(x: ir.Value) -> bool:
        """onnx's checker wants a rank for every input, so one that varies crosses only on request."""
        is_asked_for = context.options.stitch == "add-fwd-outputs" or context.overrides.get(x.name or "")
        return bool(is_asked_for) or not facts_of(x).rank_varies

    # A shape of its own is one more output, which the strategies that recompute must not add.
    stitch(
        context,
        backward,
        can_be_saved=can_be_saved,
        shape_suffices=lambda x: saves or not (x.is_graph_input() or x.is_graph_output()),
        barriers=context.options.memory_budget is not None,
    )
    graph, op = backward.graph, Builder(context, forward)
    graph.name, roles = f"{forward.name}_backward", {}
    position = {value: index for index, value in enumerate(defined(forward))}
    for value in sorted([*backward.values, *backward.shapes], key=position.__getitem__):
        if value in backward.values:
            port, sent, role = backward.values[value], value, "value"
        else:
            port, role = backward.shapes[value], "shape"
            sent = ir.Value(name=context.names.fresh(f"{value.name}_shape"))
            op.append(ir.Node("", "Shape", [value], outputs=[sent]), [shape_facts(value)])
        _send(sent, port, graph)
        if port.is_graph_input():
            roles[sent.name or ""] = {role: value.name or ""}
    _expose(training, selection, backward, graph)
    ports = {
        "inputs": roles | {seed: {"gradient": name} for name, seed in manifest.seeds.items()},
        "outputs": {gradient: {"gradient": name} for name, gradient in manifest.gradients.items()},
    }
    graph.opset_imports.update(forward.opset_imports)
    model = ir.Model(
        graph,
        ir_version=context.model.ir_version,
        functions=list(context.model.functions.values()),
        device_configurations=context.model.device_configurations,
    )
    return replace(training, manifest=replace(manifest, backward=ports), backward_model=model)


def _send(value: ir.Value, port: ir.Value, backward: ir.Graph) -> None:
    """Give the backward model a forward value: as a copy of a weight, or by name."""
    port.name = value.name
    _declare_like(port, value, facts_of(value))
    if value.is_initializer():
        port.const_value = value.const_value
        backward.register_initializer(port)
    if value.is_graph_input() or not value.is_initializer():
        backward.inputs.append(port)
    if value.graph is not None and value.producer() is not None and not value.is_graph_output():
        value.graph.outputs.append(_declare_like(value, value, facts_of(value)))


def _expose(training: TrainingModel, selection: Selection, backward: Backward, graph: ir.Graph) -> None:
    """Make the seeds inputs of `graph`, and the gradients its outputs."""
    for value, seed in zip(selection.of, backward.seeds, strict=True):
        facts = gradient_facts(value)
        if training.manifest.loss:
            op = Builder(training.context, prefix=f"{value.name}/grad")
            y, shape = op.wrap(value), facts.static_shape
            if shape is None and graph is not training.model.graph:
                raise UsageError("With --backward, reduction=none needs a loss of a fixed shape.")
            ones = op.full(y.shape_tensor if shape is None else shape, 1, y.dtype)
            op.append(ir.Node("", "Identity", [ones.value], outputs=[seed]), [facts])
            if shape is None and (producer := value.producer()) is not None:
                producer.append(op.release())
            else:
                prepend(graph, op.release())
            continue
        seed.name = training.manifest.seeds[value.name or ""]
        graph.inputs.append(_declare_like(seed, value, facts))
        is_scalar = facts.static_shape == ()
        if facts.rank_varies and not facts.containers:
            seed.shape, is_scalar = ir.Shape([]), value.shape == ir.Shape([])
            seed.metadata_props[ANY_RANK] = "true"
        if is_scalar and facts.dtype is not None:
            seed.const_value = ir.Tensor(np.ones((), facts.dtype.numpy()))
            graph.register_initializer(seed)
    for value, gradient in backward.gradients.items():
        gradient.name = training.manifest.gradients[value.name or ""]
        graph.outputs.append(declare_derivative(gradient, value))


def declare_derivative(port: ir.Value, value: ir.Value) -> ir.Value:
    """Declare the gradient or the tangent of `value`. onnx's checker wants a shape for any rank."""
    facts = gradient_facts(value)
    _declare_like(port, value, facts)
    if facts.rank_varies and not facts.containers:
        port.shape = ir.Shape([])
    return port


def _declare_like(port: ir.Value, value: ir.Value, facts: Facts) -> ir.Value:
    """Declare what is proven about `value`, under the names that the file gives its dynamic sizes."""
    stated, interface = value.shape, value.is_graph_input() or value.is_graph_output()
    declare(port, facts)
    if port.shape is not None and stated is not None and len(stated) == len(port.shape) and interface:
        sizes = zip(facts.shape or (), port.shape, stated, strict=True)
        port.shape = ir.Shape([ours if _is_stale(x, size, value) else x for size, ours, x in sizes])
    return port


def _is_stale(dim: int | ir.SymbolicDim, size: Size, value: ir.Value) -> bool:
    """Return whether a declared size is unreliable: a number, or an input's name on what is another size."""
    if isinstance(dim, int) or dim.value is None:
        return True
    inputs = value.graph.inputs if value.graph is not None else ()
    return is_named(size) and name_of(size) != dim.value and any(dim in (x.shape or ()) for x in inputs)
