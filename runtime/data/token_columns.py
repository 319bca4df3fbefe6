"""Takes columns out of batches of tokens: those that are only padding, or all but a few for the check."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.data.dataset import Dataset, ModelWithLoss
from onnx_autodiff.runtime.data.filling import MASK, POSITIONS, TOKEN_TYPES, role_of
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.engine.ort import RunError

_SAMPLED_TOKENS = 8
_ROUNDING = 1e-5


@dataclass(frozen=True)
class TokenColumns:
    """The inputs whose axis 1 may have any size, and is as long as that of the `mask`."""

    mask: str
    names: Sequence[str]
    losses: Mapping[str, Mapping[str, Any]]
    # Of two sequences that merely have one width, the mask describes one at most.
    is_one_sequence: bool

    @classmethod
    def of(cls, consumer: ModelWithLoss, batch: Arrays) -> TokenColumns | None:
        ports = {str(x.name): x for x in consumer.data_inputs if x.name in batch}
        masks = [name for name in ports if MASK.fullmatch(role_of(name, ports)) and batch[name].ndim == 2]
        if len(masks) != 1:
            return None
        names = [
            x for x, port in ports.items() if _is_free(port) and batch[x].shape[:2] == batch[masks[0]].shape
        ]
        losses = consumer.manifest.losses
        roles = [role_of(x, ports) for x in names if x not in losses]
        sequences = [x for x in roles if not any(y.fullmatch(x) for y in (MASK, POSITIONS, TOKEN_TYPES))]
        return cls(masks[0], names, losses, len(sequences) <= 1) if masks[0] in names else None

    def trimmed(self, batch: Arrays) -> Arrays:
        """Return the batch without its last columns that hold neither a token nor a label."""
        used = batch[self.mask] != 0
        for name in self.names:
            if (loss := self.losses.get(name)) is not None and loss.get("mask") != self.mask:
                ignored = (
                    batch[name] == loss["ignore_index"] if "ignore_index" in loss else np.zeros_like(used)
                )
                used = used | ~ignored.reshape(*used.shape, -1).all(-1)
        width = 1 + max(np.flatnonzero(used.any(0)), default=0)
        return batch | {name: np.ascontiguousarray(batch[name][:, :width]) for name in self.names}

    def shortened(self, batch: Arrays) -> Arrays:
        """Return each example's first and last few tokens. The shortest example keeps some padding."""
        mask = batch[self.mask] != 0
        if mask.shape[1] <= _SAMPLED_TOKENS or not mask.any(1).all():
            return batch
        columns, shortest = [], mask.sum(1).argmin()
        for number, real in enumerate(mask):
            tokens, padding = np.flatnonzero(real), np.flatnonzero(~real)[:1]
            count = min(_SAMPLED_TOKENS - int(number == shortest) * len(padding), len(tokens))
            kept = [
                *tokens[: count // 2],
                *tokens[count // 2 - count :],
                *padding.repeat(_SAMPLED_TOKENS - count),
            ]
            columns.append(sorted(kept))
        rows = np.arange(len(mask))[:, None]
        return batch | {name: batch[name][rows, np.array(columns)] for name in self.names}


def without_padding(
    data: Dataset, columns: TokenColumns, probes: Sequence[Array], loss: Callable[[Arrays], float]
) -> Dataset:
    """Return `data` with its batches trimmed, if that leaves the `loss` of each of `probes` as it is.

    A probe holds the rows of a batch. Any of them that trimming does not narrow shows nothing.
    """
    pairs = [(batch, columns.trimmed(batch)) for batch in map(data.batch, probes)]
    pairs = [
        (wide, narrow) for wide, narrow in pairs if narrow[columns.mask].shape != wide[columns.mask].shape
    ]
    try:
        losses = [(loss(wide), loss(narrow)) for wide, narrow in pairs]
    except RunError:
        return data
    if not any(wide for wide, _ in losses) or not all(abs(a - b) <= _ROUNDING * abs(a) for a, b in losses):
        return data
    return replace(data, read=lambda rows, seed: columns.trimmed(data.read(rows, seed)))


def _is_free(port: ir.Value) -> bool:
    return port.shape is None or (port.shape.rank() > 1 and not isinstance(port.shape[1], int))
