"""Relates a model's layers to the PyTorch modules that PEFT names, also where one layer packs several."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import did_you_mean, near_names
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.weights.layers import Layer

_STEPS_TO_ATTENTION = 8
Factors = tuple[Array, Array]


def module_of(stem: str) -> str:
    """Return the module's name, from a weight's name or alias. onnxruntime-genai's builder shortens one."""
    module = re.sub(r"(\.MatMul)?[._]weight(?![a-z]).*$", "", stem)
    return (
        re.sub(r"(\.layers\.\d+)\.attn\.", r"\1.self_attn.", module) if ".MatMul.weight" in stem else module
    )


def parts_of(stem: str, layer: Layer) -> dict[str, slice]:
    """Return the modules that the layer computes, each with its part of the outputs."""
    module = module_of(stem)
    attention = (
        _attention_after(layer.node) if stem.rpartition(".MatMul.weight")[0].endswith("qkv_proj") else None
    )
    if attention is None:
        return {module: slice(None)}
    heads, shared = (attention.attributes.get_int(key, 0) for key in ("num_heads", "kv_num_heads"))
    size = layer.sizes[1] // (heads + 2 * shared)
    ends = [size * n for n in (0, heads, heads + shared, heads + 2 * shared)]
    return {module.replace("qkv_proj", f"{x}_proj"): slice(*ends[i : i + 2]) for i, x in enumerate("qkv")}


def is_called(module: str, name: str) -> bool:
    """Return whether `name` is the module's name or its end, as PEFT matches a target."""
    return f".{module}".replace("/", ".").endswith(f".{name}")


def factors_for(
    layers: Mapping[ir.Value, tuple[str, Layer]], given: Mapping[str, Factors]
) -> dict[ir.Value, Factors]:
    """Return the `given` modules' factors by weight, in PyTorch's layout. A packed layer's ranks add up."""
    places = {module_of(stem): (weight, slice(None)) for weight, (stem, _) in layers.items()}
    places |= {x: (weight, part) for weight, found in layers.items() for x, part in parts_of(*found).items()}
    pieces: dict[ir.Value, list[Factors]] = {}
    for module, (a, b) in _unfused(given, places):
        weight, part = places[counterpart(module, places)]
        layer = layers[weight][1]
        (inputs, outputs), window = layer.sizes, layer.window
        wanted = (len(a), inputs, *window), (len(range(outputs)[part]), len(a), *[1] * len(window))
        if (a.shape, b.shape) != wanted or layer.groups != 1:
            raise AutodiffError(
                f"The adapter of '{module}' has the shapes {list(a.shape)} and {list(b.shape)}, which do not "
                f"fit '{weight.name}'. Give the model that it was trained on."
            )
        whole = np.zeros((outputs, *b.shape[1:]), b.dtype)
        whole[part] = b
        pieces.setdefault(weight, []).append((a, whole))
    return {
        weight: (np.concatenate([a for a, _ in pairs]), np.concatenate([b for _, b in pairs], 1))
        for weight, pairs in pieces.items()
    }


def counterpart(name: str, ours: Collection[str]) -> str:
    """Return the one of `ours` that is PEFT's `name`. Either may have a prefix, such as `bert.`."""
    found = [name] if name in ours else [x for x in ours if is_called(x, name) or is_called(name, x)]
    if len(found) != 1:
        hint = did_you_mean(found or near_names(name, ours, cutoff=0.5), "")
        raise AutodiffError(
            f"The adapter has '{name}', which is {'several layers' if found else 'no layer'} of the model. "
            f"{hint} Give the model that it was trained on, and any --new-head.".replace("  ", " ")
        )
    return found[0]


def _unfused(given: Mapping[str, Factors], ours: Collection[str]) -> Iterator[tuple[str, Factors]]:
    """The builder takes Phi-3's `gate_up_proj` apart."""
    for module, (a, b) in given.items():
        if module.endswith("gate_up_proj") and not any(x.endswith("gate_up_proj") for x in ours):
            for name, half in zip(("gate", "up"), np.split(b, 2), strict=True):
                yield module.replace("gate_up", name), (a, half)
        else:
            yield module, (a, b)


def _attention_after(node: ir.Node) -> ir.Node | None:
    reached = [node]
    for _ in range(_STEPS_TO_ATTENTION):
        reached = [successor for x in reached for successor in x.successors()]
        if found := [x for x in reached if "kv_num_heads" in x.attributes]:
            return found[0]
    return None
