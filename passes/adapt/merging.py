"""Folds trained adapters into their weights. One that cannot be folded stays a side branch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.graph.ports import Functions
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.adapt.lora import Adapter, add_side_branches
from onnx_autodiff.passes.adapt.side_branch import has_folded_relu
from onnx_autodiff.passes.base.storage import add_on_demand, new_weight, values_of
from onnx_autodiff.passes.quantized.weights import integer_weights
from onnx_autodiff.passes.weights.layers import Readers, layers_of, readers_of
from onnx_autodiff.training.lora import Lora


@dataclass(frozen=True)
class MergeError:
    """What rounding added as `--merge` folded adapters into integer weights. The figures are norms."""

    merged: int
    # Adapters whose weights have an unknown layout, or other readers.
    left: list[str]
    # Adapters that were trained behind a folded Relu, and now act before it.
    clipped: list[str]
    of_weights: float
    of_adapters: float


def fold_in(
    context: Context, adapters: Sequence[Adapter], lora: Lora, *, requantize: bool
) -> MergeError | None:
    """With `requantize`, integer weights take their adapters too, and the error of that is returned."""
    functions = context.model.functions
    branches = [x for x in adapters if not can_merge(x, functions)]
    for adapter in adapters:
        if can_merge(adapter, functions):
            merge(context, adapter, lora)
    error = _requantize(context.model, branches, lora) if requantize and branches else None
    add_side_branches(context, [x for x in branches if error is None or x.weight.name in error.left], lora)
    return error


def _requantize(model: ir.Model, adapters: Sequence[Adapter], lora: Lora) -> MergeError:
    weights, left, squares = integer_weights(model), [], np.zeros(3)
    biases = {x: x.dequantized() for x in weights.values() if x and x.factors}
    for adapter in adapters:
        weight, readers = weights.get(adapter.weight), readers_of(adapter.weight, model.functions)
        if weight is None or any(x.others for x in readers.values()):
            left.append(str(adapter.weight.name))
            continue
        change = change_of(adapter, lora)
        if weight.packed:
            change = np.pad(change.T, [(0, 0), (0, weight.shape[1] - len(change))])
        weight.store(wanted := weight.dequantized() + change)
        squares += [np.square(x, dtype=float).sum() for x in (weight.dequantized() - wanted, wanted, change)]
    for bias, values in biases.items():
        bias.store(values)
    error, *sizes = squares.tolist()
    merged = [x.weight for x in adapters if x.weight.name not in left]
    clipped = [str(x.name) for x in merged if any(map(has_folded_relu, layers_of(x, model.functions)))]
    return MergeError(len(merged), left, clipped, *(math.sqrt(error / (size or 1)) for size in sizes))


def can_merge(adapter: Adapter, functions: Functions) -> bool:
    return all(map(_takes_merged, readers_of(adapter.weight, functions).values()))


def _takes_merged(readers: Readers) -> bool:
    return not any(layer.route.quantized or readers.others for layer in readers.layers)


def change_of(adapter: Adapter, lora: Lora) -> Array:
    """Return what merging adds, in the layout of the weight's layer."""
    a, b = map(values_of, adapter.factors)
    change = lora.change(a, b, adapter.groups)
    return change.T if adapter.outputs_first and change.ndim == 2 else change


def merge(context: Context, adapter: Adapter, lora: Lora) -> None:
    """Add the adapter to its weight, or to a copy for the layers if anything else reads the weight."""
    weight = adapter.weight
    readers = readers_of(weight, context.model.functions)
    if weight.is_graph_output() or any(x.others for x in readers.values()):
        assert weight.dtype is not None
        merged = values_of(weight) + change_of(adapter, lora)
        own = new_weight(context.names.fresh(f"{weight.name}.merged"), merged, weight.dtype)
        context.model.graph.register_initializer(own)
        for node, index in (use for use, found in readers.items() if found.layers):
            node.replace_input_with(index, own)
    else:
        add_on_demand(weight, lambda: change_of(adapter, lora))
