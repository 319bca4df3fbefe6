"""Gives weights low-rank adapters, as side branches for training or merged for inference."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import Names, nested, operator_name
from onnx_autodiff.compiler.graph.ports import Functions
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.adapt.peft_files import Peft, module_name, read_peft
from onnx_autodiff.passes.adapt.peft_modules import (
    Factors,
    counterpart,
    factors_for,
    is_called,
    module_of,
    parts_of,
)
from onnx_autodiff.passes.adapt.side_branch import add_side_branch
from onnx_autodiff.passes.base.inlining import inline_call
from onnx_autodiff.passes.base.storage import new_weight, set_values, values_of
from onnx_autodiff.passes.head.last_layer import last_layers
from onnx_autodiff.passes.normalise.normal_form import gather_weights
from onnx_autodiff.passes.weights.aliases import find_aliases, is_generated, name_for_input
from onnx_autodiff.passes.weights.layers import Layer, is_looked_up, layers_of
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
    # The PyTorch modules that the layer computes, each with its part of the outputs.
    modules: Mapping[str, slice]


def attach_adapters(model: ir.Model, options: Options, head: list[ir.Value]) -> list[ir.Value]:
    """Return the factors of the adapters that `--lora` asks for."""
    if options.lora is None:
        return []
    lora = Lora.parse(options.lora)
    gather_weights(model)
    adapters = plan_adapters(model, options, head, options.wrt)
    add_side_branches(Context(model, options), adapters, lora)
    return [factor for adapter in adapters for factor in adapter.factors]


def plan_adapters(
    model: ir.Model, options: Options, head: Collection[ir.Value], named: Collection[str]
) -> list[Adapter]:
    """Return the adapters that `--lora` or `--adapter` asks for. No layer changes yet.

    Without targets, a fixed kernel gets one too if it is `named`, as a checkpoint may hold it.
    """
    lora = Lora.parse(str(options.lora))
    layers = {x: found for x, found in _candidates(model).items() if x not in head}
    names, aliases = Names.of_values(model), find_aliases(model)
    for weight, layer in layers.items():
        name = weight.name or ""
        if name not in aliases and is_generated(name) and (alias := name_for_input(layer.node, 1)):
            aliases[name] = names.fresh(alias)
    stems = {weight: aliases.get(weight.name or "", weight.name or "") for weight in layers}
    if options.adapter is not None:
        peft = read_peft(options.adapter)
        _load_weights(model, peft, aliases)
        starts = factors_for({x: (stems[x], layer) for x, layer in layers.items()}, peft.factors)
        return [
            _adapter(x, layer, stems[x], names, in_layout(*starts[x]))
            for x, layer in layers.items()
            if x in starts
        ]
    wanted = {weight for weight, stem in stems.items() if any(stem + x in named for x in SUFFIXES)}
    if lora.targets:
        modules = {x: [module_of(stems[x]), *parts_of(stems[x], layer)] for x, layer in layers.items()}
        chosen = {x for target in lora.targets for x in _targets(Matcher(layers, aliases), target, modules)}
    else:
        chosen = _defaults(model, layers, wanted)
        chosen -= _output_layers(model, layers) - wanted if options.lora_spares_head else set()
    if not chosen:
        weights = model.graph.initializers.values()
        readers = sorted({operator_name(node) for x in weights for node in x.consumers() if node.domain})
        found = f" This model's weights are read by {', '.join(readers)}." if readers else ""
        raise AutodiffError(
            f"--lora finds no weight to adapt. {_KINDS} An embedding table needs target=NAME.{found}"
        )
    return [
        _adapter(weight, layer, stems[weight], names, lora)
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


def _targets(weights: Matcher, target: str, modules: Mapping[ir.Value, Sequence[str]]) -> list[ir.Value]:
    try:
        return weights.match("--lora target", target, modules)
    except NoMatch as error:
        if found := [x for x, names in modules.items() if any(is_called(name, target) for name in names)]:
            return found
        raise NoMatch(f"{error} {_KINDS}") from error


def _output_layers(model: ir.Model, layers: Mapping[ir.Value, Layer]) -> set[ir.Value]:
    """Those of a decoder with `use_cache_branch` lie in its branches. A cache is no result of a layer."""
    last = {x.layer.node for graph in nested(model.graph) for x in last_layers(model, graph)}
    found = {weight: layer.sizes[1] for weight, layer in layers.items() if layer.node in last}
    return {weight for weight, size in found.items() if size == max(found.values())}


def _load_weights(model: ir.Model, peft: Peft, aliases: Mapping[str, str]) -> None:
    """Give the model an adapter folder's whole weights, which are in PyTorch's layout."""
    ours = {aliases.get(name, name): x for name, x in model.graph.initializers.items()}
    for name, values in peft.weights.items():
        weight = ours[counterpart(name, ours)]
        if module_name(name) in peft.copied and is_tied(weight, model.functions):
            raise AutodiffError(
                f"The adapter replaces '{name}' alone, and the model has one tensor for its embeddings and "
                "its head. Merge the adapter in PEFT, and export that model."
            )
        stored = values.T if is_transposed(weight, model.functions) else values
        if stored.shape != values_of(weight).shape or not (weight.dtype and weight.dtype.is_floating_point()):
            raise AutodiffError(
                f"The adapter has '{name}' in the shape {list(values.shape)}, which does not fit "
                f"'{weight.name}'. Give the model that it was trained on, and any --new-head."
            )
        set_values(weight, stored)


def is_transposed(weight: ir.Value, functions: Functions) -> bool:
    """Return whether it is stored as the transpose of its PyTorch module's weight."""
    return any(not (x.outputs_first or _is_conv1d(weight, x)) for x in layers_of(weight, functions)[:1])


def _is_conv1d(weight: ir.Value, layer: Layer) -> bool:
    """GPT-2's layers keep their weights as [inputs, outputs], and so an exporter keeps their names."""
    return layer.node.op_type == "Gemm" and weight in layer.node.inputs and not is_generated(str(weight.name))


def is_tied(weight: ir.Value, functions: Functions) -> bool:
    """Return whether it is both an embedding table and a layer's weight."""
    return is_looked_up(weight, functions) and bool(layers_of(weight, functions))


def in_layout(a: Array, b: Array) -> tuple[Array, Array]:
    """Return PyTorch's factors in this project's layout, or the reverse. Kernels are alike in both."""
    return (a.T, b.T) if a.ndim == 2 else (a, b)


def _defaults(model: ir.Model, layers: dict[ir.Value, Layer], wanted: set[ir.Value]) -> set[ir.Value]:
    objections = classify_weights(model)
    return {
        weight
        for weight, layer in layers.items()
        if (weight in wanted or layer.route.quantized or objections[weight] is None)
        and not is_looked_up(weight, model.functions)
    }


def _adapter(weight: ir.Value, layer: Layer, stem: str, names: Names, start: Lora | Factors) -> Adapter:
    a_name, b_name = (names.fresh(stem + suffix) for suffix in SUFFIXES)
    if isinstance(start, Lora):
        inputs, outputs = layer.sizes
        a_shape, b_shape = start.shapes(inputs, outputs, layer.window, layer.groups)
        start = initial_values(a_name, a_shape, inputs * math.prod(layer.window)), np.zeros(b_shape)
    a, b = (new_weight(name, x, layer.route.dtype) for name, x in zip((a_name, b_name), start, strict=True))
    return Adapter(weight, (a, b), layer.outputs_first, layer.groups, parts_of(stem, layer))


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
