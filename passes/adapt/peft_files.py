"""PEFT's adapter folder: `adapter_config.json` and `adapter_model.safetensors`."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors
import safetensors.numpy

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.training.lora import Lora

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_TYPES = {"F64": ir.DataType.DOUBLE, "F32": ir.DataType.FLOAT, "F16": ir.DataType.FLOAT16}
_TYPES["BF16"] = ir.DataType.BFLOAT16
# With these, a layer computes more than `W x + B A x`, or the base model was changed too.
_VARIANTS = (
    "use_dora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "arrow_config",
)
_CHANGING_THE_BASE = ("pissa", "olora", "corda", "loftq")


@dataclass(frozen=True)
class Peft:
    """Tensors in PyTorch's layout: A is [rank, inputs], and B [outputs, rank]."""

    rank: int
    # Every module gains `scale * B A`, whatever its own rank.
    scale: float
    factors: Mapping[str, tuple[Array, Array]]
    # Whole weights, such as a head's, by their names in PyTorch.
    weights: Mapping[str, Array]
    # The modules of which PEFT makes a copy for those weights. The others are overwritten, with their ties.
    copied: Collection[str]


def peft_files(folder: str | Path) -> list[Path]:
    return [Path(folder, CONFIG), Path(folder, TENSORS)]


def read_peft(folder: str | Path) -> Peft:
    config, tensors = _contents(folder)
    if config.get("peft_type") != "LORA":
        raise AutodiffError(
            f"'{folder}' holds a {config.get('peft_type')} adapter. Only LORA can be applied."
        )
    start = str(config.get("init_lora_weights"))
    if used := [key for key in _VARIANTS if config.get(key)] + [start] * start.startswith(_CHANGING_THE_BASE):
        raise AutodiffError(
            f"'{folder}' was trained with {used[0]}. Merge it in PEFT, and export that model."
        )
    modules = dict.fromkeys(found[1] for name in tensors if (found := _FACTOR.fullmatch(name)))
    try:
        pairs = {x: (tensors.pop(f"{x}.lora_A.weight"), tensors.pop(f"{x}.lora_B.weight")) for x in modules}
        rank, scale = int(config["r"]), _scale(config, "", int(config["r"]))
        factors = {x: (a, b * np.float32(_scale(config, x, len(a)) / scale)) for x, (a, b) in pairs.items()}
    except (KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise AutodiffError(f"The adapter '{folder}' is damaged ({error!r}). Save it again.") from error
    if others := [name for name in tensors if ".lora_" in name] or ([] if factors else ["no adapter"]):
        raise AutodiffError(
            f"'{folder}' holds {others[0]}. Only linear and convolution layers can be adapted."
        )
    weights = {x.replace(".base_layer.", "."): y for x, y in tensors.items()}
    listed = [] if config.get("ensure_weight_tying") else config.get("modules_to_save") or []
    copied = {module_name(x) for x in weights if any(f"{end}." in x for end in listed)}
    return Peft(rank, scale, factors, weights, copied)


def module_name(weight: str) -> str:
    return weight.rpartition(".")[0]


def write_peft(adapter: Peft, config: Path, tensors: Path, base_model: str | None) -> None:
    ranks = {module: len(a) for module, (a, _) in adapter.factors.items()}
    usual = Counter(ranks.values()).most_common(1)[0][0]
    others = {module: rank for module, rank in ranks.items() if rank != usual}
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_model,
        "r": usual,
        "lora_alpha": _whole(adapter.scale * usual),
        "rank_pattern": others,
        "alpha_pattern": {module: _whole(adapter.scale * rank) for module, rank in others.items()},
        "target_modules": list(ranks),
        "modules_to_save": sorted(adapter.copied) or None,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    config.write_text(json.dumps(settings, indent=2) + "\n")
    named = {}
    for name, values in adapter.weights.items():
        module, dot, kind = name.rpartition(".")
        named[f"{module}.base_layer{dot}{kind}" if module in ranks else name] = values
    for module, (a, b) in adapter.factors.items():
        named |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    arrays = {_PREFIX + name: np.ascontiguousarray(x) for name, x in named.items()}
    tensors.write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))


def _contents(folder: str | Path) -> tuple[dict[str, Any], dict[str, Array]]:
    try:
        config, tensors = (path.read_bytes() for path in peft_files(folder))
        # safetensors.numpy knows no bfloat16, in which most adapters are trained.
        arrays = {
            name.removeprefix(_PREFIX): np.frombuffer(x["data"], _TYPES[x["dtype"]].numpy()).reshape(
                x["shape"]
            )
            for name, x in sorted(safetensors.deserialize(tensors))  # type: ignore[no-untyped-call]
        }
        return dict(json.loads(config)), {name: x.astype(np.float32) for name, x in arrays.items()}
    except OSError as error:
        raise AutodiffError(
            f"Cannot read '{error.filename}': {error.strerror}. --adapter takes a folder with {CONFIG} and "
            f"{TENSORS}."
        ) from error
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise AutodiffError(f"The adapter '{folder}' is damaged ({error!r}). Save it again.") from error


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = float(next(own, config["lora_alpha"]))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _whole(number: float) -> float:
    return round(number) if math.isclose(number, round(number)) else number


def with_adapter(options: Options) -> Options:
    """Return `options` with the `--lora` that their `--adapter` implies."""
    if options.adapter is None:
        return options
    peft, asked = read_peft(options.adapter), options.lora and Lora.parse(options.lora)
    implied = f"rank={peft.rank},alpha={_whole(peft.scale * peft.rank)!r}"
    if asked and not (asked.rank == peft.rank and math.isclose(asked.scale, peft.scale)):
        raise UsageError(f"The adapter '{options.adapter}' has {implied}, unlike --lora. Leave --lora out.")
    return replace(options, lora=options.lora or implied)
