"""Compares analytic gradients with directional derivatives: many at once, then singly if they disagree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnx_autodiff.runtime.check.derivatives.differences import Stencil
from onnx_autodiff.runtime.check.derivatives.objective import Objective
from onnx_autodiff.runtime.check.report import TensorResult
from onnx_autodiff.runtime.check.tape.values import Array, dot, noise, norm

TOLERANCE = 0.02  # Of one gradient's norm.
# Where few values can lie near a kink, a smaller error is a fault too, if the measurements all agree on it.
_FINE_TOLERANCE = 0.003
_FEW_VALUES = 50_000
_GROUP_TOLERANCE = 0.002  # Stricter, since a single random direction can understate an error.
_ROUNDING = 1e-5  # About a hundred float32 roundings.
_RANDOM_DIRECTIONS = 3
_FINE_DIRECTIONS = 6
# A model of few values is cheap to measure, and rounds far less. A larger gap gets more random directions.
_CLEAR_GAP = 1e-4
_GROUP_TENSORS = 256
_GROUP_ELEMENTS = 1 << 26
_GROUP_SPREAD = 1e4  # Between the norms in one group. Gradients that are only rounding noise end up apart.

ZERO = TensorResult("unchecked", reason="zero wherever it was tried")
ON_A_KINK = TensorResult("undecided", reason="the model has a kink or is not finite at these inputs")
_ONLY_ROUNDING = TensorResult("unchecked", reason="zero but for rounding")


class Comparison:
    """Judges the analytic gradients at one point. Their entries that are not finite are passed over."""

    def __init__(self, objective: Objective, gradients: Mapping[str, Array], *, was_float16: bool) -> None:
        """A model that `was_float16` has rounded constants in its rules."""
        self._objective = objective
        self._is_fine = objective.size <= _FEW_VALUES and not was_float16
        self._proof = _FINE_TOLERANCE if self._is_fine else TOLERANCE
        self._directions = _FINE_DIRECTIONS if self._is_fine else _RANDOM_DIRECTIONS
        self._random = np.random.default_rng(0)
        self._gradients = dict(gradients)
        self._known: dict[str, Array] = {}
        for name, gradient in gradients.items():
            if not (finite := np.isfinite(gradient)).all():
                self._known[name], self._gradients[name] = finite, np.where(finite, gradient, 0)
        self._norms = {name: norm(gradient) for name, gradient in self._gradients.items()}

    def results(self, *, each_tensor: bool) -> Iterator[tuple[str, TensorResult]]:
        for group in [[name] for name in self._gradients] if each_tensor else self._groups():
            if len(group) > 1 and not self._is_fine and self._is_only_rounding(group):
                yield from ((name, _ONLY_ROUNDING) for name in group)
            else:
                yield from self._judge(group)

    def matches(self) -> dict[str, TensorResult]:
        """Return the gradients that pass as a group. Nothing is concluded about the others."""
        errors = ((group, self._joint_error(group)) for group in self._groups() if self._norms[group[0]])
        return {x: TensorResult("passed", e) for group, e in errors if e <= _GROUP_TOLERANCE for x in group}

    def _groups(self) -> Iterator[list[str]]:
        group: list[str] = []
        for name in sorted(self._gradients, key=lambda name: -self._norms[name]):
            if group and not self._fit([*group, name]):
                yield group
                group = []
            group.append(name)
        if group:
            yield group

    def _fit(self, group: Sequence[str]) -> bool:
        return (
            len(group) <= _GROUP_TENSORS
            and sum(self._gradients[name].size for name in group) <= _GROUP_ELEMENTS
            and self._norms[group[0]] <= _GROUP_SPREAD * self._norms[group[-1]]
        )

    def _is_only_rounding(self, group: Sequence[str]) -> bool:
        """Every attention layer has such a gradient, that of its keys' bias. One test serves them all."""
        sizes = [self._norms[name] for name in group]
        if not min(sizes) or _GROUP_SPREAD * max(sizes) > max(self._norms.values()):
            return False
        direction = {name: self._random_direction(name) for name in group}
        rounding = _ROUNDING * self._objective.sensitivity(direction)
        return max(*sizes, abs(float(self._objective.derivatives(direction).sum()))) <= rounding

    def _judge(self, group: Sequence[str]) -> Iterator[tuple[str, TensorResult]]:
        error = self._joint_error(group)
        if error <= _GROUP_TOLERANCE:
            yield from (
                (name, TensorResult("passed", error) if self._norms[name] else ZERO) for name in group
            )
        elif len(group) == 1:
            yield group[0], self._examine(group[0])
        else:
            yield from self._judge(group[: len(group) // 2])
            yield from self._judge(group[len(group) // 2 :])

    def _joint_error(self, group: Sequence[str]) -> float:
        """Return a group's error, scaled so that even its smallest tensor's relative error shows in full."""
        unit = min(self._norms[name] for name in group)
        worst = 0.0
        further = [self._random_direction] * _RANDOM_DIRECTIONS if self._is_fine else []
        for tried, make in enumerate([self._random_direction, self._along_gradient, *further]):
            if tried >= 2 and worst <= _CLEAR_GAP:
                break
            direction = {}
            for name in group:
                # Unequal weights, so that equal and opposite errors do not cancel.
                weight = self._random.uniform(1, 2) * (unit / self._norms[name] if unit else 1)
                direction[name] = np.asarray(make(name) * weight)
            analytic = sum(dot(self._gradients[name], direction[name]) for name in group)
            gap = abs(float(self._objective.derivatives(direction).sum()) - analytic)
            worst = max(worst, _ratio(gap, unit))
            if worst > _GROUP_TOLERANCE:
                break
        return worst

    def _along_gradient(self, name: str) -> Array:
        """Return the gradient's own direction, of norm 1, along which a wrong scale shows in full."""
        gradient = self._gradients[name]
        return np.asarray(gradient / np.float64(self._norms[name] or 1), gradient.dtype)

    def _random_direction(self, name: str) -> Array:
        """Return a direction of variance 1.

        Any error shows at about its norm, also where the gradient is 0.
        """
        direction = noise(self._random, self._gradients[name])
        return np.asarray(direction * self._known[name]) if name in self._known else direction

    def _examine(self, name: str) -> TensorResult:
        size = self._norms[name]
        rounding = _ROUNDING * self._objective.sensitivity({name: self._random_direction(name)})
        allowed, provable = TOLERANCE * size + rounding, self._proof * size + rounding
        verdict, worst = "passed", 0.0
        directions = [self._along_gradient, *[self._random_direction] * self._directions]
        # A gradient that is only rounding has no scale to test. One direction shows if it should be more.
        for make in directions if size > rounding else directions[-1:]:
            gap, doubt, measured = self._gap(name, make(name), provable)
            error = _ratio(gap, max(size, abs(measured)))
            if gap > provable + doubt:
                return TensorResult("failed", error, f"{100 * error:.{0 if error > 0.1 else 1}f}% off")
            if not gap <= allowed:
                verdict = "undecided"
            worst = max(worst, error)
        if verdict == "undecided":
            return ON_A_KINK
        if size <= allowed:  # Not even the wrong sign need have shown.
            return _ONLY_ROUNDING if size else ZERO
        return TensorResult("passed", worst if rounding <= TOLERANCE * size else None)

    def _gap(self, name: str, direction: Array, allowed: float) -> tuple[float, float, float]:
        """Return the gap to the analytic derivative, its uncertainty, and the measured derivative."""
        analytic = dot(self._gradients[name], direction)
        sweep = {}
        for stretch in 1, 1 / 8, 8:
            sweep[stretch] = self._objective.derivatives({name: direction}, Stencil(stretch))
            measured = float(sweep[stretch].sum())
            if abs(measured - analytic) <= allowed:
                return abs(measured - analytic), 0, measured
        steps = itertools.pairwise(sorted(sweep))
        unsteadiness, stretch = min((_distance(sweep[a], sweep[b]), a) for a, b in steps)
        # On a kink every step gives the same central difference, and only the two sides disagree.
        one_sided = self._objective.derivatives({name: direction}, Stencil(stretch, one_sided=True))
        measured = float(sweep[stretch].sum())
        return abs(measured - analytic), 4 * (unsteadiness + _distance(one_sided, sweep[stretch])), measured


def _distance(a: Array, b: Array) -> float:
    distance = max(abs(float((a - b).sum())), float(np.linalg.norm(a - b)))
    return distance if math.isfinite(distance) else math.inf


def _ratio(part: float, total: float) -> float:
    if part == 0:
        return 0.0
    return part / total if total and math.isfinite(part) else math.inf
