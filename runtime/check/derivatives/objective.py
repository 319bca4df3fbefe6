"""The scalar that a training model differentiates, and its directional derivatives by chained JVPs."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.runtime.check.derivatives.conditioning import (
    has_singularity,
    infinite_slopes,
    rounding_scale,
)
from onnx_autodiff.runtime.check.derivatives.differences import BLUR, Stencil, Tangents
from onnx_autodiff.runtime.check.derivatives.jvp import TangentPropagator
from onnx_autodiff.runtime.check.tape.recording import Slot, Step, Tape
from onnx_autodiff.runtime.check.tape.values import (
    Array,
    Values,
    each,
    is_finite,
    is_float,
    noise,
    norm,
    tensors,
)
from onnx_autodiff.runtime.engine.ort import RunError

_CENTRAL = Stencil()
_LEAN = 0.2
_LEAST_SEED = 1 / 32  # Further down, an output that moves only by rounding would drown the others.


def terms(manifest: Manifest) -> list[str]:
    """Return the tensors that the objective is a weighted sum of."""
    return [manifest.loss] if manifest.loss else list(manifest.seeds)


class Objective:
    """The loss, or the sum of `seed * tensor`, at the point that `tape` recorded."""

    def __init__(self, tape: Tape, manifest: Manifest, given: Values, propagator: TangentPropagator) -> None:
        self._tape, self._propagator = tape, propagator
        random = np.random.default_rng(0)
        self._weights = {
            name: given.get(port, each(lambda y: _seed(random, y), tape[name]))
            for name, port in manifest.seeds.items()
        }
        if manifest.loss:
            self._weights[manifest.loss] = np.ones_like(tape[manifest.loss])
        self._ports = manifest.seeds
        self._stopped = {tape.slots[name] for name in manifest.stopped if name in tape.slots}
        self._ends = {tape.slots[name] for name in self._weights}
        self._steps = _leading_to(self._ends, tape.steps)
        self._last_reader = {slot: step for step in self._steps for slot in step.inputs}
        outputs = [slot for step in self._steps for slot in step.outputs]
        self.size = sum(getattr(tape.values[slot], "size", 0) for slot in outputs)  # Values on the way.
        self._not_finite = {slot for slot in outputs if not is_finite(tape.values[slot])}

    @property
    def seeds(self) -> Values:
        return {port: self._weights[name] for name, port in self._ports.items()}

    def balance(self, names: Iterable[str]) -> None:
        """Scale down the seeds of the outputs that move fastest, which would hide a fault in the others."""
        if len(self._weights) < 2:
            return
        random, values = np.random.default_rng(0), {name: self._tape[name] for name in names}
        direction = {name: noise(random, x) for name, x in values.items() if isinstance(x, np.ndarray)}
        speeds = {
            name: norm(derivatives)
            for name, derivatives in self._derivatives_by_term(direction, _CENTRAL).items()
        }
        moving = {name: speed for name, speed in speeds.items() if 0 < speed < np.inf}
        for name, speed in moving.items():
            factor = max(min(moving.values()) / speed, _LEAST_SEED)
            self._weights[name] = each(functools.partial(operator.mul, factor), self._weights[name])

    def derivatives(self, direction: Mapping[str, Array], stencil: Stencil = _CENTRAL) -> Array:
        """Return the directional derivative of each summand, or NaN where that cannot be measured."""
        return np.concatenate([np.zeros(0), *self._derivatives_by_term(direction, stencil).values()])

    def _derivatives_by_term(self, direction: Mapping[str, Array], stencil: Stencil) -> dict[str, Array]:
        moving: dict[Slot, Any] = {self._tape.slots[name]: tangent for name, tangent in direction.items()}
        try:
            for step in self._steps:
                if not moving.keys().isdisjoint(step.inputs):
                    self._advance(step, moving, stencil)
        except RunError:
            return {"": np.array([np.nan])}
        derivatives = {}
        for name, weight in self._weights.items():
            pairs = zip(tensors(weight), tensors(moving.get(self._tape.slots[name], [])), strict=False)
            parts = (np.multiply(w, np.where(w == 0, 0, t), dtype=np.float64).ravel() for w, t in pairs)
            derivatives[name] = np.concatenate([np.zeros(0), *parts])
        return derivatives

    def sensitivity(self, direction: Mapping[str, Array]) -> float:
        """Return the scale of rounding errors: the derivative's change for a relative error of 1 per node."""
        exact = self.derivatives(direction)
        blurred = (
            self.derivatives(direction, Stencil(blur=np.random.default_rng(seed))) for seed in range(2)
        )
        return max(float(np.linalg.norm(derivatives - exact)) for derivatives in blurred) / BLUR

    def is_finite(self) -> bool:
        return all(is_finite(self._tape.values[slot]) for slot in self._ends)

    def is_singular(self, name: str) -> bool:
        """Return whether an infinite slope or an overflow on the way excuses a non-finite gradient."""
        return bool(self._not_finite) or has_singularity(self._tape, self._steps, [self._tape.slots[name]])

    def bypassed(self, names: Collection[str]) -> dict[ir.Graph, tuple[ir.Node, frozenset[str]]]:
        """Return each body that did not run, with its node and the `names` whose gradients it would carry."""
        tape = self._tape
        live = self._ends.union(self._last_reader) - self._stopped
        read: dict[tuple[ir.Node, ir.Graph], set[Slot]] = defaultdict(set)
        for x in tape.bypasses:
            if x.body not in tape.entered and any(
                is_float(tape.values[y]) for y in live.intersection(x.outputs)
            ):
                read[x.node, x.body].update(x.inputs)
        found = {}
        for (node, body), slots in read.items():
            steps = _leading_to(slots, tape.steps, self._stopped)
            sources = slots.union(*(step.inputs for step in steps))
            if carried := frozenset(name for name in names if tape.slots[name] in sources):
                found[body] = node, carried
        return found

    def _advance(self, step: Step, moving: dict[Slot, Any], stencil: Stencil) -> None:
        values = self._tape.values
        tangents: Tangents = [moving.get(slot) for slot in step.inputs]
        operands = [values[slot] for slot in step.inputs]
        results = self._propagator(step.kernel, operands, tangents, stencil)
        for slot, tangent in zip(step.outputs, results, strict=False):
            value = values[slot]
            if tangent is None or slot in self._stopped or not is_float(value):
                continue
            if isinstance(value, np.ndarray):
                if stencil.blur:
                    spread = rounding_scale(step.kernel.name, operands, tangents, value, tangent)
                    tangent = stencil.blurred(tangent, spread)
                if (singular := infinite_slopes(step.kernel.name, operands[0], value)) is not None:
                    tangent = np.where(singular & ~np.isfinite(tangent), 0, tangent)
                if slot in self._not_finite:
                    tangent = np.where(np.isfinite(value), tangent, 0)
                tangent = np.asarray(tangent + moving[slot] if slot in moving else tangent, value.dtype)
            moving[slot] = tangent
        for slot in step.inputs:
            if self._last_reader[slot] is step and slot not in self._ends:
                moving.pop(slot, None)


def _seed(random: np.random.Generator, output: Array) -> Array:
    """Return random weights, none of them near 0, and exactly 0 for an element that is not finite.

    They lean towards 1 and towards the output, or the sums in a normalisation's gradient would average out.
    """
    entries = noise(random, output)
    seed = (entries + np.sign(entries)) / 2 + _LEAN * (1 + np.sign(output))
    return np.where(np.isfinite(output), seed, 0).astype(output.dtype)


def _leading_to(ends: Iterable[Slot], steps: list[Step], stopped: Collection[Slot] = ()) -> list[Step]:
    live, found = set(ends), []
    for step in reversed(steps):
        if any(slot in live and slot not in stopped for slot in step.outputs):
            live.update(step.inputs)
            found.append(step)
    return found[::-1]
