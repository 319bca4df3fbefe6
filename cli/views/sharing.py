"""The words for weights that an exporter copied or merged, and for what was done about them."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx_autodiff.passes.base.compiled import TyingCandidates
    from onnx_autodiff.passes.base.results import Origin, Sharing


def changes(sharing: Sharing) -> list[str]:
    tied = [f"{copy} is now {_relation(origin, origin.original)}" for copy, origin in sharing.tied.items()]
    splits = Counter(sharing.untied.values())
    return tied + [f"{name} is split into {added + 1} weights" for name, added in splits.items()]


def advice(candidates: TyingCandidates, aliases: Mapping[str, str]) -> list[str]:
    lines = []
    for name, origin in candidates.copies.items():
        copy, original = (aliases.get(x, x) for x in (name, origin.original))
        flag = f"--tie {shlex.quote(f'{origin.original}={name}')}"
        lines.append(f"{copy} equals {_relation(origin, original)}. To train them as one: {flag}")
    for name, layers in candidates.shared.items():
        flag = f"--untie {shlex.quote(name)}"
        lines.append(f"{aliases.get(name, name)} serves {layers} layers. To train them apart: {flag}")
    return lines


def _relation(origin: Origin, name: str) -> str:
    return f"{name} transposed" if origin.transposed else name
