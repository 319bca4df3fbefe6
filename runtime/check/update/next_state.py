"""What a training step's next state should be: accumulation, loss scaling and clipping, in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.runtime.check.tape.values import Array, Values, dot
from onnx_autodiff.runtime.check.update.formulas import FORMULAS

STEPS_BEFORE_DOUBLING = 1000
_LEAST_LOSS_SCALE = 2.0**-14
_CLIP_EPSILON = 1e-6

Entries = Any  # An index into a flattened tensor.


def windows(manifest: Manifest) -> Iterator[tuple[str, str, str]]:
    """Yield the count of each counted part of the loss, and the inputs that weigh the runs of a window."""
    for number, count in enumerate(manifest.update.get("counts", ())):
        if count is not None:
            suffix, scalars = f"_{number}" if number else "", manifest.update["scalars"]
            yield count, scalars[f"accumulated_unit{suffix}"], scalars[f"accumulated_surplus{suffix}"]


class NextState:
    """The state after one run, from the state before it (`fed`) and the run's own gradients (in `outputs`).

    The parts of a loss must have equal weights in their window, since only their sum can be read.
    """

    def __init__(self, manifest: Manifest, fed: Callable[[str], Array], outputs: Values) -> None:
        self._manifest, self._recipe, self._fed, self._outputs = manifest, manifest.update, fed, outputs
        self._before = {role: fed(name).item() for role, name in self._recipe["scalars"].items()}
        self._runs = self._before.get("accumulated", 0) + 1
        self._is_due = self._runs >= self._recipe["accumulate"]
        self._run_weight, self._window_weight = 1.0, float(self._runs)
        weighing = {}
        for count, unit, surplus in windows(manifest):
            weighing[unit] = fed(unit).item() or outputs[count].item()
            self._run_weight = outputs[count].item() / weighing[unit]
            weighing[surplus] = fed(surplus).item() + self._run_weight - 1
            self._window_weight = self._runs + weighing[surplus]
        clip, is_scaled = self._recipe["clip_norm"], "loss_scale" in self._before
        self.norm = self._norm() if self._is_due and (clip is not None or is_scaled) else 0.0
        self._applies = self._is_due and bool(np.isfinite(self.norm) or not is_scaled)
        self.shrink = 1.0 if clip is None else min(1.0, clip / (self.norm + _CLIP_EPSILON))
        self.scalars = self._counters() | {x: 0 if self._is_due else y for x, y in weighing.items()}

    def of_weight(self, weight: str, at: Entries, gain: float = 1) -> dict[tuple[str, ...], Array]:
        """Return some entries of a weight and its state, by the inputs whose next values add up to each.

        `gain` multiplies the gradient, to show what its rounding can do.
        """
        slots = self._recipe["slots"].get(weight, {})
        totals = tuple(name for role, name in slots.items() if role.startswith("accumulated"))
        state = {role: self._entries(weight, name, at) for role, name in slots.items() if name not in totals}
        total = self._total(weight, at, gain)
        reached = weight not in self._recipe["reached"] or self._outputs[self._recipe["reached"][weight]] > 0
        if "idle" in state:
            idle = state["idle"] + (not reached)
            reached, state["idle"] = idle.item() < self._runs, 0 * idle if self._is_due else idle
        w = self._entries(weight, weight, at)
        if self._applies and reached:
            w = self._moved(weight, w, total / self._window_weight * self.shrink, state)
        elif self._applies:
            state["missed"] = state["missed"] + 1
        following = {(weight,): w} | {(slots[role],): value for role, value in state.items()}
        return following | ({totals: np.zeros_like(total) if self._is_due else total} if totals else {})

    def _moved(self, weight: str, w: Array, g: Array, state: dict[str, Array]) -> Array:
        exempt = {"weight_decay": 0.0} if weight in self._recipe["undecayed"] else {}
        lr = self._before["learning_rate"] * self._recipe.get("lr_scales", {}).get(weight, 1.0)
        settings = SimpleNamespace(**self._recipe["settings"] | {"lr": lr} | exempt)
        if "master" in state:  # It counts where the weight is its rounding, and otherwise starts afresh.
            rounded = state["master"].astype(np.float32).astype(self._fed(weight).dtype)
            w = np.where(rounded == w, state["master"], w)
        count = self._before["step"] + 1 - int(state.get("missed", np.zeros(1)).item())
        w = FORMULAS[self._recipe["optimizer"]](w, -g if settings.maximize else g, state, count, settings)
        if "master" in state:
            state["master"] = w
        return w

    def _counters(self) -> dict[str, float]:
        before = self._before
        after = {"step": before["step"] + self._applies}
        if "accumulated" in before:
            after["accumulated"] = 0 if self._is_due else self._runs
        if "loss_scale" in before:
            scale, streak, skipped = (before[x] for x in ("loss_scale", "loss_scale_streak", "skipped"))
            if self._applies and streak + 1 == STEPS_BEFORE_DOUBLING:
                scale, streak = 2 * scale, 0
            elif self._applies:
                streak += 1
            elif self._is_due:
                scale, streak, skipped = max(scale / 2, _LEAST_LOSS_SCALE), 0, skipped + 1
            after |= {"loss_scale": scale, "loss_scale_streak": streak, "skipped": skipped}
        return {self._recipe["scalars"][role]: value for role, value in after.items()}

    def _norm(self) -> float:
        """Return the norm of the mean gradient of all weights."""
        totals = (self._total(weight, slice(None), dtype=None) for weight in self._manifest.applied)
        return float(np.sqrt(sum(dot(total, total) for total in totals))) / self._window_weight

    def _total(self, weight: str, at: Entries, gain: float = 1, dtype: Any = np.float64) -> Array:
        """Return the weighted sum of the window's gradients, this run's included."""
        total = np.asarray(self._outputs[self._manifest.applied[weight]].ravel()[at], dtype)
        total = total if gain * self._run_weight == 1 else total * (gain * self._run_weight)
        for role, name in self._recipe["slots"].get(weight, {}).items():
            if role.startswith("accumulated"):
                total = total + self._entries(weight, name, at, dtype)
        return total

    def _entries(self, weight: str, name: str, at: Entries, dtype: Any = np.float64) -> Array:
        value = self._fed(name)
        if value.dtype.kind != "f":
            return value.ravel()
        shape = self._outputs[self._manifest.applied[weight]].shape
        return np.asarray(np.broadcast_to(value, shape).reshape(-1)[at], dtype)
