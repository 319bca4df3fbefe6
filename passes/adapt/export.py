"""Puts trained values back into the model that they were trained from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.files.repair import FIRST_IR_WITH_CONSTANT_INITIALIZERS
from onnx_autodiff.compiler.graph.graphs import nested, release_outputs, remove
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.adapt.lora import (
    Adapter,
    add_side_branches,
    in_layout,
    is_tied,
    is_transposed,
    plan_adapters,
)
from onnx_autodiff.passes.adapt.merging import MergeError, fold_in
from onnx_autodiff.passes.adapt.modes import set_for_inference
from onnx_autodiff.passes.adapt.peft_files import Peft, module_name, read_peft
from onnx_autodiff.passes.adapt.running_stats import separate_as_in
from onnx_autodiff.passes.adapt.tying import share_as_asked
from onnx_autodiff.passes.base.results import Origin
from onnx_autodiff.passes.base.storage import ConstantLocations, discard, set_values, values_of
from onnx_autodiff.passes.head.head import attach_head
from onnx_autodiff.passes.normalise.attributes import attribute_weights, store_attributes
from onnx_autodiff.passes.normalise.normal_form import gather_weights
from onnx_autodiff.passes.quantized.masters import store_masters
from onnx_autodiff.passes.weights.aliases import find_aliases
from onnx_autodiff.training.lora import SUFFIXES, Lora

State = Mapping[str, Array]


@dataclass(frozen=True)
class _Trained:
    """A model with its trained weights, whose adapters are not yet part of it."""

    model: ir.Model
    locations: ConstantLocations
    ties: Mapping[str, Origin]
    # The whole weights that were trained.
    weights: list[ir.Value]
    adapters: list[Adapter]


def export_model(
    source: Source, options: Options, state: State, on_merge: Callable[[MergeError], None] | None = None
) -> ir.Model:
    """Return the tuned model, made of the freshly loaded `source`. `state` is keyed by state input names.

    With `on_merge`, adapters are folded into integer weights too, and it is told the error of that.
    """
    trained = _trained(source.model, options, state)
    if options.lora is not None:
        context, lora = Context(source.model, options), Lora.parse(options.lora)
        if (error := fold_in(context, trained.adapters, lora, requantize=bool(on_merge))) and on_merge:
            on_merge(error)
    return _finished(trained, source)


def export_base(source: Source, options: Options, state: State) -> tuple[ir.Model, dict[str, Array]]:
    """Return the model with an optional input for each factor, which is 0 by default, and the factors."""
    trained = _trained(source.model, options, state)
    add_side_branches(Context(source.model, options), trained.adapters, Lora.parse(str(options.lora)))
    factors = {x: values_of(x) for adapter in trained.adapters for x in adapter.factors}
    for factor, values in factors.items():
        set_values(factor, np.zeros_like(values))
    model = _finished(trained, source)
    model.graph.inputs.extend(x for x in factors if not x.is_graph_input())
    return model, {str(x.name): values for x, values in factors.items()}


def export_peft(source: Source, options: Options, state: State) -> Peft:
    """Return the adapters by PyTorch's module, with any whole weights that were trained beside them."""
    trained, lora = _trained(source.model, options, state), Lora.parse(str(options.lora))
    aliases, functions = find_aliases(source.model), source.model.functions
    factors: dict[str, tuple[Array, Array]] = {}
    for adapter in trained.adapters:
        if adapter.groups != 1:
            raise AutodiffError(
                f"PEFT has no form for the adapter of the grouped convolution '{adapter.weight.name}'. "
                "Leave it out with target=GLOB, or save a FILE.onnx_adapter."
            )
        a, b = in_layout(*map(values_of, adapter.factors))
        factors |= {module: (a, b[part]) for module, part in adapter.modules.items()}
    ours = {aliases.get(str(x.name), str(x.name)): x for x in source.model.graph.initializers.values()}
    changed = {name: x for name, x in ours.items() if x in trained.weights}
    weights = {
        name: values_of(x).T if is_transposed(x, functions) else values_of(x) for name, x in changed.items()
    }
    # PEFT's copy of a module needs all of its tensors, takes no adapter, and is tied to nothing.
    spoilt = {module_name(name) for name, x in ours.items() if name not in changed or is_tied(x, functions)}
    copied = {module_name(x) for x in changed if x.endswith(".weight")} - spoilt - factors.keys()
    if options.adapter:
        earlier = read_peft(options.adapter)
        weights, copied = {**earlier.weights, **weights}, {*earlier.copied, *copied}
    return Peft(lora.rank, lora.scale, factors, weights, copied)


def _trained(model: ir.Model, options: Options, state: State) -> _Trained:
    locations = ConstantLocations(model)
    gather_weights(model)
    ties = share_as_asked(model, options).tied
    separate_as_in(state, model)
    head = attach_head(model, options, state)
    planned = [] if options.lora is None else plan_adapters(model, options, head, state)
    # An adapter that is left out of the state was frozen, and so is as it started.
    adapters = [x for x in planned if options.adapter or any(factor.name in state for factor in x.factors)]
    in_attributes = attribute_weights(model)
    whole = [
        *model.graph.initializers.values(),
        *(x for held in in_attributes.values() for x in held.values()),
    ]
    weights = [*whole, *(x for adapter in adapters for x in adapter.factors)]
    requantized = store_masters(model, state)
    if state or options.adapter is None:
        _require_a_match(state, {x.name or "" for x in weights} | requantized, head, options)
    for weight in weights:
        if weight.name and weight.name in state and weight.name not in requantized:
            set_values(weight, _checked(weight, np.asarray(state[weight.name])))
    store_attributes(in_attributes)
    return _Trained(model, locations, ties, [x for x in whole if x.name in state or x in head], adapters)


def _finished(trained: _Trained, source: Source) -> ir.Model:
    model = trained.model
    _restore_copies(model.graph, trained.ties)
    trained.locations.restore()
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
