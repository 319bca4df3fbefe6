"""Gives weights low-rank adapters, as side branches for training or merged for inference."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import Names
from onnx_autodiff.compiler.graph.ports import Functions
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.adapt.side_branch import add_side_branch
from onnx_autodiff.passes.base.inlining import inline_call
from onnx_autodiff.passes.base.storage import new_weight, set_values, values_of
from onnx_autodiff.passes.normalise.normal_form import gather_weights
from onnx_autodiff.passes.weights.aliases import find_aliases, is_generated, name_for_input
from onnx_autodiff.passes.weights.layers import Layer, Readers, is_looked_up, layers_of, readers_of
from onnx_autodiff.passes.weights.names import Matcher, NoMatch
from onnx_autodiff.passes.weights.trainable import classify_weights
from onnx_autodiff.training.lora import SUFFIXES, Lora, initial_values

_KINDS = "Adapters go on the weights of MatMul, Gemm and Conv layers."


@dataclass(frozen=True)
class Adapter:
    weight: ir.Value
    factors: tuple[ir.Value, ir.Value]
    # The layout of the weight's first layer, which the factors follow.
    outputs_first: bool
    groups: int


def attach_adapters(model: ir.Model, options: Options, head: list[ir.Value]) -> list[ir.Value]:
    """Return the factors of the adapters that `--lora` asks for."""
    if options.lora is None:
        return []
    lora = Lora.parse(options.lora)
    gather_weights(model)
    adapters = plan_adapters(model, lora, head, options.wrt)
    add_side_branches(Context(model, options), adapters, lora)
    return [factor for adapter in adapters for factor in adapter.factors]


def plan_adapters(
    model: ir.Model, lora: Lora, head: Collection[ir.Value], named: Collection[str]
) -> list[Adapter]:
    """Return fresh adapters for the weights that `lora` asks for. The model does not change yet.

    Without targets, a fixed kernel gets one too if it is `named`, as a checkpoint may hold it.
    """
    layers = {x: found for x, found in _candidates(model).items() if x not in head}
    names, aliases = Names.of_values(model), find_aliases(model)
    for weight, layer in layers.items():
        name = weight.name or ""
        if name not in aliases and is_generated(name) and (alias := name_for_input(layer.node, 1)):
            aliases[name] = names.fresh(alias)
    stems = {weight: aliases.get(weight.name or "", weight.name or "") for weight in layers}
    wanted = {weight for weight, stem in stems.items() if any(stem + x in named for x in SUFFIXES)}
    chosen = (
        _targets(Matcher(layers, aliases), lora, layers) if lora.targets else _defaults(model, layers, wanted)
    )
    if not chosen:
        raise AutodiffError(
            f"--lora finds no weight to adapt. {_KINDS} An embedding table needs target=NAME."
        )
    return [
        _fresh_adapter(weight, layer, stems[weight], lora, names)
        for weight, layer in layers.items()
        if weight in chosen
    ]


def _candidates(model: ir.Model) -> dict[ir.Value, Layer]:
    """Each weight that can be adapted, with its first layer."""
    layers = {x: layers_of(x, model.functions) for x in model.graph.initializers.values()}
    # Side branches for both factors of one product would miss the term that merging both adds.
    taken = {(x.route.calls, x.node) for found in layers.values() for x in found if x.index}
    return {
        weight: found[0]
        for weight, found in layers.items()
        if found
        and len({layer.groups for layer in found}) == 1
        and all(layer.index or (layer.route.calls, layer.node) not in taken for layer in found)
    }


def _targets(weights: Matcher, lora: Lora, adaptable: Collection[ir.Value]) -> set[ir.Value]:
    try:
        return set(weights.match_all("--lora target", lora.targets, adaptable))
    except NoMatch as error:
        raise NoMatch(f"{error} {_KINDS}") from error


def _defaults(model: ir.Model, layers: dict[ir.Value, Layer], wanted: set[ir.Value]) -> set[ir.Value]:
    objections = classify_weights(model)
    return {
        weight
        for weight, layer in layers.items()
        if (weight in wanted or layer.route.quantized or objections[weight] is None)
        and not is_looked_up(weight, model.functions)
    }


def _fresh_adapter(weight: ir.Value, layer: Layer, stem: str, lora: Lora, names: Names) -> Adapter:
    inputs, outputs = layer.sizes
    a_shape, b_shape = lora.shapes(inputs, outputs, layer.window, layer.groups)
    a_name, b_name = (names.fresh(stem + suffix) for suffix in SUFFIXES)
    a = new_weight(
        a_name, initial_values(a_name, a_shape, inputs * math.prod(layer.window)), layer.route.dtype
    )
    b = new_weight(b_name, np.zeros(b_shape), layer.route.dtype)
    return Adapter(weight, (a, b), layer.outputs_first, layer.groups)


def add_side_branches(context: Context, adapters: Sequence[Adapter], lora: Lora) -> None:
    model = context.model
    for adapter in adapters:
        while calls := [
            x.route.calls[0] for x in layers_of(adapter.weight, model.functions) if x.route.calls
        ]:
            inline_call(context, calls[0], f"adapt '{adapter.weight.name}' (leave it out with target=GLOB)")
        for factor in adapter.factors:
            model.graph.register_initializer(factor)
        for layer in layers_of(adapter.weight, model.functions):
            backwards = layer.outputs_first != adapter.outputs_first
            add_side_branch(context, layer, adapter.factors, lora.scale, backwards)


def can_merge(adapter: Adapter, functions: Functions) -> bool:
    return all(map(_takes_merged, readers_of(adapter.weight, functions).values()))


def _takes_merged(readers: Readers) -> bool:
    return not any(layer.route.quantized or readers.others for layer in readers.layers)


def merge(context: Context, adapter: Adapter, lora: Lora) -> None:
    """Add the adapter to its weight, or to a copy for the layers if anything else reads the weight."""
    weight, (a, b) = adapter.weight, map(values_of, adapter.factors)
    change = lora.change(a, b, adapter.groups)
    merged = values_of(weight) + (change.T if adapter.outputs_first and change.ndim == 2 else change)
    readers = readers_of(weight, context.model.functions)
    if weight.is_graph_output() or any(x.others for x in readers.values()):
        assert weight.dtype is not None
        own = new_weight(context.names.fresh(f"{weight.name}.merged"), merged, weight.dtype)
        context.model.graph.register_initializer(own)
        for node, index in (use for use, found in readers.items() if found.layers):
            node.replace_input_with(index, own)
    else:
        set_values(weight, merged)
