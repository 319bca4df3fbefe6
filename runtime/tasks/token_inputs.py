"""Feeds padded tokens to a model, and finds by experiment the side on which it needs its padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.data.columns import Column
from onnx_autodiff.runtime.data.filling import (
    MASK,
    TOKEN_TYPES,
    Filler,
    Ports,
    as_fed,
    required,
    role_of,
    token_input,
)
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.engine.ort import RunError, Session
from onnx_autodiff.runtime.prepare.tokens import Padded, Side

_PROBE_PADDING: dict[Side, tuple[int, int]] = {"right": (0, 5), "left": (5, 0)}
# Relative changes of a model's output. Dynamic quantization alone can move it by the largest.
_LAST_PLACES, _ROUNDING, _QUANTIZATION = 1e-5, 1e-3, 0.1


@dataclass(frozen=True)
class TokenInputs:
    ids: ir.Value
    masks: Sequence[ir.Value]
    types: Sequence[ir.Value]
    side: Side = "right"
    # Recurrent states, which start from zeros.
    states: dict[str, Column] = field(default_factory=dict)

    @classmethod
    def of(cls, ports: Ports) -> TokenInputs:
        matrices = {name: x for name, x in required(ports).items() if x.shape is None or x.shape.rank() == 2}
        masks, types = (
            [x for name, x in matrices.items() if role.fullmatch(role_of(name, required(ports)))]
            for role in (MASK, TOKEN_TYPES)
        )
        return cls(ports[token_input(ports) or ""], masks, types)

    @property
    def names(self) -> list[str]:
        return [str(port.name) for port in (self.ids, *self.masks, *self.types)]

    @property
    def width(self) -> int | None:
        """The number of tokens, if the model insists on one."""
        size = None if self.ids.shape is None else self.ids.shape[1]
        return size if isinstance(size, int) and size > 0 else None

    def feeds(self, tokens: Padded, filler: Filler) -> Arrays:
        pairs = [
            (self.ids, tokens.ids),
            *((x, tokens.mask) for x in self.masks),
            *((x, tokens.type_ids) for x in self.types),
        ]
        batch = {str(port.name): as_fed(port, values) for port, values in pairs}
        batch |= {name: column.take(np.zeros(len(tokens.ids), int)) for name, column in self.states.items()}
        return filler.completed(batch, len(tokens.ids))


@dataclass(frozen=True)
class Probe:
    """Runs the source model on one example, and reads its `output`."""

    session: Session
    output: str
    inputs: TokenInputs
    filler: Filler
    pad_id: int
    # The model's fixed batch size, or 1.
    copies: int

    def padding_side(self, ids: Array, *, per_token: bool) -> tuple[Side, bool, list[str]]:
        """Return the side for padding, whether the output is then exactly as without, and any warning."""
        if self.inputs.width is not None:  # There is no run without padding to compare with.
            return "right", False, []
        alone, changes = self._run(ids, (0, 0)), {}
        for side, padding in _PROBE_PADDING.items():
            padded = self._run(ids, padding)
            real = padded[padding[0] : padding[0] + len(ids)] if per_token else padded
            changes[side] = _change(alone, real)
            if changes[side] <= _ROUNDING:
                return side, changes[side] <= _LAST_PLACES, []
        side = "left" if changes["left"] < changes["right"] / 4 else "right"
        if changes[side] <= _QUANTIZATION:
            return side, False, []
        warning = (
            f"Padding changes '{self.output}' by {changes[side]:.0%}, on either side, so an example's result "
            "depends on its batch. Export the model with an attention mask, or use --batch-size 1."
        )
        return side, False, [warning]

    def is_causal(self, ids: Array) -> bool:
        """Whether the last token leaves the outputs for the earlier ones as they are."""
        padding = (0, (self.inputs.width or len(ids)) - len(ids))
        other = np.append(ids[:-1], abs(int(ids[-1]) - 1))
        earlier, moved = (self._run(x, padding)[: len(ids) - 1] for x in (ids, other))
        return _change(earlier, moved) <= _ROUNDING

    def require_causal(self, ids: Array) -> None:
        """A model that sees the token that it is to predict would learn nothing."""
        if not self.is_causal(ids):
            raise AutodiffError(
                "The model is no causal language model: a later token changes its earlier outputs, so it "
                "cannot learn to generate. If the table has labels, name them with --column label=NAME."
            )

    def _run(self, ids: Array, padding: tuple[int, int]) -> Array:
        rows = np.tile(np.pad(ids, padding, constant_values=self.pad_id), (self.copies, 1))
        mask = np.tile(np.pad(np.ones(len(ids), bool), padding), (self.copies, 1))
        tokens = Padded(ids=rows, mask=mask, type_ids=0 * rows, counted=mask)
        try:
            return np.asarray(self.session.run(self.inputs.feeds(tokens, self.filler))[self.output][0], float)
        except RunError as error:
            raise AutodiffError(f"The model cannot run a text of {len(rows[0])} tokens: {error}.") from error


def _change(before: Array, after: Array) -> float:
    change = np.linalg.norm(after - before) / (np.linalg.norm(before) or 1)
    return float(change) if np.isfinite(change) else np.inf
