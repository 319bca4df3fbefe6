"""Judges the gradients of a training model at one point."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.runtime.check import float16, points
from onnx_autodiff.runtime.check.derivatives.compare import ON_A_KINK, Comparison
from onnx_autodiff.runtime.check.derivatives.jvp import TangentPropagator
from onnx_autodiff.runtime.check.derivatives.objective import Objective, terms
from onnx_autodiff.runtime.check.outputs import differing
from onnx_autodiff.runtime.check.points import Point
from onnx_autodiff.runtime.check.report import TensorResult
from onnx_autodiff.runtime.check.sensitivity import Unsteady, jittered
from onnx_autodiff.runtime.check.tape.values import Values, is_finite, norm, tensors
from onnx_autodiff.runtime.check.under_test import ModelUnderTest
from onnx_autodiff.runtime.engine.ort import RunError

Results = dict[str, TensorResult]
_ENOUGH_FAILURES = 8  # Proving one takes twenty passes, and a wrong rule can spoil every gradient.
_NOISE_MARGIN = 4

_NOT_FINITE = TensorResult("failed", reason="not finite")
_SINGULAR = TensorResult("undecided", reason="it is not finite, and the model has a kink or a pole here")
_SEQUENCE = TensorResult("undecided", reason="it is not a tensor")
_UNSTEADY = TensorResult("undecided", reason="the model is too unsteady to compare at these inputs")
_LEFT = TensorResult("undecided", reason="the check stopped after other failures")
_ESTIMATED = TensorResult("estimated", reason="only an estimate, checked for shape, type and finiteness")


class Broken(Exception):
    """The training model is wrong in a way that needs no finite differences to see."""


class DoesNotRun(Broken):
    """The forward graph runs, and the training model does not."""


@dataclass(frozen=True)
class Trial:
    """One run of the training model."""

    point: Point
    objective: Objective
    feeds: Values  # The point's, with the seeds.
    outputs: Values


class Judge:
    def __init__(self, tested: ModelUnderTest, given_seeds: Values, *, each_tensor: bool) -> None:
        self._tested, self._given_seeds, self._each_tensor = tested, given_seeds, each_tensor
        self._propagator = TangentPropagator(tested.manifest.ties)

    def run(self, point: Point, *, first: bool = False) -> Trial:
        """Run the training model, and hold its gradients to their tensors' shapes and types."""
        tested = self._tested
        objective = Objective(point.tape, tested.manifest, self._seeds(point, first), self._propagator)
        if not self._given_seeds:
            objective.balance(tested.gradient_names)
        feeds = point.feeds | objective.seeds
        try:
            outputs = tested.run(feeds)
        except RunError as error:
            raise DoesNotRun(f"The forward graph runs, but the training model does not: {error}.") from error
        for name, port in tested.gradient_names.items():
            _require_like(name, outputs[port], point.tape[name])
        return Trial(point, objective, feeds, outputs)

    def not_finite(self, trial: Trial, *, excuse_outputs: bool) -> Results:
        """Return the results of the gradients that hold NaN or infinity.

        With `excuse_outputs`, that is no fault of a partly finite gradient if the outputs hold them too.
        """
        results = {}
        for name, port in self._tested.gradient_names.items():
            if is_finite(gradient := trial.outputs[port]):
                continue
            if not trial.objective.is_singular(name):
                results[name] = _NOT_FINITE
            elif (
                not excuse_outputs
                or trial.objective.is_finite()
                or not np.isfinite(tensors(gradient)[0]).any()
            ):
                results[name] = _SINGULAR
        return results

    def results(self, trial: Trial, names: Sequence[str], advance: Callable[[], None]) -> Results:
        """Compare with finite differences, and then what passed in float32 with the float16 model."""
        found = self._compare(trial, names, advance)
        found |= self._second_opinion(trial.point, found)
        passed = [name for name, result in found.items() if result.verdict == "passed"]
        objections = self.in_float16(trial, [x for x in passed if x not in self._tested.manifest.estimated])
        return found | {x: objections[x] for x in objections if x in found and found[x].verdict != "failed"}

    def in_float16(self, trial: Trial, verified: Sequence[str] = ()) -> Results:
        """Return the results of the float16 gradients that are not finite, or differ from `verified` ones."""
        if not self._tested.is_float16:
            return {}
        seeds, own = trial.objective.seeds, not self._given_seeds
        return float16.objections(self._tested, trial.point, seeds, verified, own_seeds=own)

    def _seeds(self, point: Point, first: bool) -> Values:
        """Return the user's seeds. At other points than theirs, only those that still fit."""
        seeds = {}
        for name, port in self._tested.manifest.seeds.items():
            if port not in self._given_seeds:
                continue
            shape, needed = np.shape(self._given_seeds[port]), np.shape(point.tape[name])
            if shape == needed:
                seeds[port] = self._given_seeds[port]
            elif first:
                raise AutodiffError(
                    f"The seed '{port}' has shape {list(shape)}, and '{name}' {list(needed)}."
                )
        return seeds

    def _second_opinion(self, point: Point, first: Results) -> Results:
        """Return new results for the doubtful gradients, from a point nearby.

        A point can lie on a kink, where the gradient is a convention. A real fault shows nearby too.
        """
        doubtful = [name for name, result in first.items() if result.verdict in ("failed", "undecided")]
        if not doubtful:
            return {}
        try:
            nearby = points.at(self._tested, points.nudged(self._tested, point, self._tested.gradient_names))
            # Other branches would say nothing about a fault in these.
            if not nearby.tape.entered >= point.tape.entered:
                return {}
            second = self._compare(self.run(nearby), doubtful, lambda: None)
        except (RunError, Unsteady):
            return {}
        return {
            name: ON_A_KINK if result.verdict == "unchecked" and first[name].verdict == "failed" else result
            for name, result in second.items()
            if result.verdict != "undecided"
        }

    def _compare(self, trial: Trial, names: Sequence[str], advance: Callable[[], None]) -> Results:
        manifest, outputs = self._tested.manifest, trial.outputs
        seen = [name for name in terms(manifest) if name in outputs]
        if unstable := differing(seen, outputs, {name: trial.point.tape[name] for name in seen}):
            raise Unsteady(
                f"The model is too unsteady to compare: onnxruntime computes {quoted(unstable)} differently "
                "in the whole model and node by node. Try other inputs with --inputs."
            )
        analytic = {name: outputs[self._tested.gradient_names[name]] for name in names}
        results = {name: _ESTIMATED for name in names if name in manifest.estimated}
        results |= {name: _SEQUENCE for name in names if not isinstance(analytic[name], np.ndarray)}
        results |= {n: r for n, r in self.not_finite(trial, excuse_outputs=True).items() if n in analytic}
        left = {name: analytic[name] for name in names if name not in results}
        comparison = Comparison(trial.objective, left, was_float16=self._tested.is_float16)
        estimates = {name: analytic[name] for name in names if results.get(name) is _ESTIMATED}
        results |= Comparison(trial.objective, estimates, was_float16=self._tested.is_float16).matches()
        failed = {}
        for name, result in comparison.results(each_tensor=self._each_tensor):
            results[name] = result
            advance()
            if result.verdict == "failed":
                failed[name] = result.error or 0.0
            if len(failed) == _ENOUGH_FAILURES and not self._each_tensor:
                break
        return dict.fromkeys(names, _LEFT) | results | dict.fromkeys(self._unsteady(trial, failed), _UNSTEADY)

    def _unsteady(self, trial: Trial, errors: dict[str, float]) -> set[str]:
        """Return the gradients that move by about their error when the inputs change by a few ULPs."""
        tested, found = self._tested, set()
        start = trial.point.feeds | {name: tested.fed(name, trial.feeds) for name in tested.movable}
        for moved in jittered(start) if errors else ():
            try:
                outputs = tested.run(trial.feeds | moved)
            except RunError:  # A float may hold a count or a size.
                break
            for name, error in errors.items():
                gradient, other = (
                    np.nan_to_num(x[tested.gradient_names[name]]) for x in (trial.outputs, outputs)
                )
                if gradient.shape == other.shape and _NOISE_MARGIN * norm(other - gradient) > error * norm(
                    gradient
                ):
                    found.add(name)
        return found


def _require_like(name: str, gradient: object, tensor: object) -> None:
    found, wanted = (
        ", ".join(f"{array.dtype}{list(array.shape)}" for array in tensors(value))
        for value in (gradient, tensor)
    )
    if found != wanted:
        raise Broken(f"The gradient of '{name}' is {found}, and the tensor itself {wanted}.")
