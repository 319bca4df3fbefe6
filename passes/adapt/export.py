"""Puts trained values back into the model that they were trained from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.files.repair import FIRST_IR_WITH_CONSTANT_INITIALIZERS
from onnx_autodiff.compiler.graph.graphs import nested, release_outputs, remove
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.adapt.lora import Adapter, add_side_branches, can_merge, merge, plan_adapters
from onnx_autodiff.passes.adapt.modes import set_for_inference
from onnx_autodiff.passes.adapt.running_stats import separate_as_in
from onnx_autodiff.passes.adapt.tying import share_as_asked
from onnx_autodiff.passes.base.results import Origin
from onnx_autodiff.passes.base.storage import ConstantLocations, discard, set_values, values_of
from onnx_autodiff.passes.head.head import attach_head
from onnx_autodiff.passes.normalise.attributes import attribute_weights, store_attributes
from onnx_autodiff.passes.normalise.normal_form import gather_weights
from onnx_autodiff.training.lora import SUFFIXES, Lora

State = Mapping[str, Array]


def export_model(source: Source, options: Options, state: State) -> ir.Model:
    """Return the tuned model, made of the freshly loaded `source`. `state` is keyed by state input names."""
    model = source.model
    locations = ConstantLocations(model)
    gather_weights(model)
    ties = share_as_asked(model, options).tied
    separate_as_in(state, model)
    head = attach_head(model, options, state)
    lora = None if options.lora is None else Lora.parse(options.lora)
    planned = [] if lora is None else plan_adapters(model, lora, head, state)
    # An adapter that is left out of the state was frozen, and so still adds nothing.
    adapters = [x for x in planned if any(factor.name in state for factor in x.factors)]
    weights = [*model.graph.initializers.values(), *(x for adapter in adapters for x in adapter.factors)]
    in_attributes = attribute_weights(model)
    weights += [x for held in in_attributes.values() for x in held.values()]
    _require_a_match(state, {x.name or "" for x in weights}, head, options)
    for weight in weights:
        if weight.name and weight.name in state:
            set_values(weight, _checked(weight, np.asarray(state[weight.name])))
    store_attributes(in_attributes)
    if lora is not None:
        _fold_in(Context(model, options), adapters, lora)
    _restore_copies(model.graph, ties)
    locations.restore()
    set_for_inference(model)
    if source.ir_version < FIRST_IR_WITH_CONSTANT_INITIALIZERS:
        model.ir_version = source.ir_version
        for graph in nested(model.graph):
            graph.inputs.extend([x for x in graph.initializers.values() if not x.is_graph_input()])
    return model


def _require_a_match(state: State, weights: set[str], head: Iterable[ir.Value], options: Options) -> None:
    if strays := [name for name in state if name.endswith(SUFFIXES) and name not in weights]:
        fault = "there is no --lora" if options.lora is None else "this --lora does not make it"
        raise AutodiffError(
            f"The state holds the adapter '{strays[0]}', but {fault}. "
            "Give the --lora, --new-head, --tie and --untie that it was trained with."
        )
    if weights.isdisjoint(state):
        found = ", ".join(map(repr, list(state)[:3])) or "nothing"
        raise AutodiffError(
            f"The state matches no weight of the model: it holds {found}{' ...' if len(state) > 3 else ''}. "
            "Key it by the training model's state inputs, and give the model that it was compiled from."
        )
    if options.lora is not None and not any(name.endswith(SUFFIXES) for name in state):
        raise AutodiffError("The state holds no adapter. Give --lora only if it was trained with it.")
    if head and not any(weight.name in state for weight in head):
        raise AutodiffError(
            "The state holds no values for the new head. Give --new-head only if it was trained with it."
        )


def _checked(weight: ir.Value, values: Array) -> Array:
    assert weight.const_value is not None
    name, shape = weight.name or "", tuple(weight.const_value.shape.numpy())
    if values.shape != shape:
        advice = "rank in --lora" if name.endswith(SUFFIXES) else "model and --new-head"
        raise AutodiffError(
            f"'{name}' has the shape {list(values.shape)} in the state, but {list(shape)} in the model. "
            f"Give the {advice} that it was trained with."
        )
    if not np.can_cast(values.dtype, np.float64):
        raise AutodiffError(f"'{name}' is {values.dtype} in the state, and a weight takes real numbers.")
    # A mask keeps the infinities that it always had.
    if (odd := ~np.isfinite(values)).any() and not np.array_equal(values[odd], values_of(weight)[odd]):
        raise AutodiffError(
            f"'{name}' holds NaN or infinity in the state. Export an earlier one, or train at a lower rate."
        )
    return values


def _fold_in(context: Context, adapters: list[Adapter], lora: Lora) -> None:
    model = context.model
    branches = [x for x in adapters if not can_merge(x, model.functions)]
    for adapter in adapters:
        if adapter not in branches:
            merge(context, adapter, lora)
    add_side_branches(context, branches, lora)


def _restore_copies(graph: ir.Graph, ties: Mapping[str, Origin]) -> None:
    """Store each tied copy again, with the values that it is now computed from."""
    for node in [x for x in graph if x.outputs and x.outputs[0].name in ties]:
        original, (copy,) = node.inputs[0], release_outputs(node)
        assert original is not None
        values = values_of(original)
        remove(node)
        set_values(copy, values.T if ties[copy.name or ""].transposed else values)
        graph.register_initializer(copy)
        if original.name != ties[copy.name or ""].original:  # It was made for a merged adapter.
            discard(original)
