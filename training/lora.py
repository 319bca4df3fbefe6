"""Low-rank adaptation: a layer's result gains (x A) B * alpha / rank."""

from __future__ import annotations

import math
import re
import zlib
from dataclasses import dataclass

import numpy as np

from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.training.settings import parse_settings

SUFFIXES = (".lora_A", ".lora_B")
_PEFT_KEYS = {"r": "rank", "lora_alpha": "alpha", "target_modules": "target"}
_LARGEST_RANK = 4096
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Lora:
    rank: int
    scale: float
    # Names or globs. With none, every weight that can be is adapted.
    targets: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Lora:
        text = re.sub(
            r"(^|,)\s*(r|lora_alpha|target_modules)\s*=", lambda x: f"{x[1]}{_PEFT_KEYS[x[2]]}=", text
        )
        settings = parse_settings("--lora", text, {"rank": 8, "alpha": math.nan, "target": None})
        rank, target = settings["rank"], settings["target"]
        alpha = rank if math.isnan(settings["alpha"]) else settings["alpha"]
        if not 0 < rank <= _LARGEST_RANK:
            raise UsageError(f"--lora rank is from 1 to {_LARGEST_RANK}, not {rank}.")
        if alpha <= 0:
            raise UsageError(f"--lora alpha is positive, not {alpha:g}.")
        return cls(
            rank,
            alpha / rank,
            () if target in (None, "all-linear") else tuple(map(str.strip, target.split("|"))),
        )

    def shapes(self, inputs: int, outputs: int, window: Shape = (), groups: int = 1) -> tuple[Shape, Shape]:
        """Return those of A and B. A kernel's groups each have `inputs`, and part of the rank."""
        if not window:
            return (inputs, self.rank), (self.rank, outputs)
        each = math.ceil(self.rank / groups)
        return (groups * each, inputs, *window), (outputs, each, *[1] * len(window))

    def change(self, a: Array, b: Array, groups: int = 1) -> Array:
        """Return what merging adds to a matrix of [inputs, outputs], or to a kernel."""
        a, b = (x.astype(np.result_type(x.dtype, np.float32)) for x in (a, b))
        if a.ndim == 2:
            return np.asarray(a * self.scale @ b)
        each = b.shape[1]
        product = b.reshape(groups, -1, each) @ (a * self.scale).reshape(groups, each, -1)
        return np.asarray(product.reshape(len(b), *a.shape[1:]))


def initial_values(name: str, shape: Shape, fan_in: int) -> Array:
    """Return uniform values within 1 / sqrt(fan_in), as in PEFT and PyTorch. The name is the seed."""
    # Unlike Generator, RandomState promises the same numbers in every release of NumPy.
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape) / math.sqrt(max(fan_in, 1))
