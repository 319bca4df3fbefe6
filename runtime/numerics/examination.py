"""The check from start to end, as it runs inside the child process."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import Model
from onnx_autodiff.runtime.isolation import Progress
from onnx_autodiff.runtime.numerics import given, points, steps
from onnx_autodiff.runtime.numerics.arrays import Values, is_finite, tensors
from onnx_autodiff.runtime.numerics.compare import Comparison
from onnx_autodiff.runtime.numerics.objective import Objective, terms
from onnx_autodiff.runtime.numerics.outputs import differing
from onnx_autodiff.runtime.numerics.points import Point
from onnx_autodiff.runtime.numerics.prepare import random_tensors
from onnx_autodiff.runtime.numerics.subject import Subject, open_model, run_in_turn
from onnx_autodiff.runtime.numerics.tangents import Carrier
from onnx_autodiff.runtime.report import Report, TensorResult, quoted, summarize
from onnx_autodiff.runtime.session import RunError

Results = dict[str, TensorResult]
_SEVERITY = ("estimated", "passed", "undecided", "failed")
_ENOUGH_FAILURES = 8  # Proving one takes twenty passes, and a wrong rule can spoil every gradient.
_UNDECIDED = TensorResult("undecided")


@dataclass(frozen=True)
class Request:
    model: Model
    source: Path | None
    backward: Path | None
    inputs: Values | None
    each_tensor: bool
    update: Path | None = None


class _Broken(Exception):
    """The training model is wrong in a way that needs no finite differences to see."""


class _Unstable(Exception):
    """The model magnifies rounding errors so much that two runs of it are not at the same point."""


def examine(request: Request, scratch: Path, progress: Progress) -> Report:
    with np.errstate(all="ignore"):
        try:
            return _Examination(request, scratch, progress).report()
        except _Broken as fault:
            return Report("failed", str(fault))
        except _Unstable as doubt:
            return Report("inconclusive", str(doubt))
        except RunError as error:
            inputs = "made-up inputs" if request.inputs is None else "these inputs"
            advice = " Give real ones with --inputs." if request.inputs is None else ""
            return Report("inconclusive", f"The model did not run on {inputs}: {error}.{advice}")


class _Examination:
    def __init__(self, request: Request, scratch: Path, progress: Progress) -> None:
        self._request, self._scratch, self._progress = request, scratch, progress
        self._subject = Subject(request.model, request.backward, request.update, scratch)
        self._manifest = self._subject.manifest
        self._carrier = Carrier(self._manifest.ties)
        self._given_seeds: Values = {}

    def report(self) -> Report:
        names = list(self._subject.claims)
        self._progress(0, len(names))
        results: Results = {}
        for point in self._points():
            found = self._compare(point, names, first=not results)
            found |= self._second_opinion(point, found)
            for name, result in found.items():
                # Later points only add branches, at odd sizes: doubt there does not undo a pass.
                if name not in results or result.verdict != "undecided":
                    results[name] = max(result, results.get(name, result), key=_severity)
        return summarize(results)

    def _points(self) -> Iterable[Point]:
        subject = self._subject
        if self._request.inputs is None:
            return points.made_up_points(subject)
        required = [str(port.name) for port in subject.required]
        feeds = given.conform(self._request.inputs, subject.ports, required)
        self._given_seeds = {port: feeds.pop(port) for port in self._manifest.seeds.values() if port in feeds}
        return [Point(feeds, subject.record(feeds))]

    def _second_opinion(self, point: Point, first: Results) -> Results:
        """A point can lie on a kink, where the gradient is a convention. A real fault shows nearby too."""
        doubtful = [name for name, result in first.items() if result.verdict in ("failed", "undecided")]
        if not doubtful:
            return {}
        try:
            nearby = points.nudged(self._subject, point, self._subject.claims)
            second = self._compare(nearby, doubtful, first=False)
        except (RunError, _Unstable):
            return {}
        return {name: result for name, result in second.items() if result.verdict != "undecided"}

    def _compare(self, point: Point, names: Sequence[str], *, first: bool) -> Results:
        objective = Objective(point.tape, self._manifest, self._usable_seeds(point), self._carrier)
        outputs = self._run(point, point.feeds | objective.seeds, first=first)
        claims = {name: outputs[self._subject.claims[name]] for name in names}
        results = {name: r for name in names if (r := self._screen(name, claims[name], objective))}
        seen = [name for name in terms(self._manifest) if name in outputs]
        if unstable := differing(seen, outputs, {name: point.tape[name] for name in seen}):
            raise _Unstable(
                f"onnxruntime computes {quoted(unstable)} differently in the whole model and node by node, "
                "so the gradients cannot be compared: try other inputs with --inputs."
            )
        comparison = Comparison(objective, {name: claims[name] for name in names if name not in results})
        failures = 0
        for name, result in comparison.results(each_tensor=self._request.each_tensor):
            results[name] = result
            if first:
                self._progress(len(results), len(names))
            failures += result.verdict == "failed"
            if failures == _ENOUGH_FAILURES and not self._request.each_tensor:
                break
        return dict.fromkeys(names, _UNDECIDED) | results

    def _usable_seeds(self, point: Point) -> Values:
        for name, port in self._manifest.seeds.items():
            shape, needed = np.shape(self._given_seeds.get(port, 0)), np.shape(point.tape[name])
            if port in self._given_seeds and shape != needed:
                raise AutodiffError(
                    f"The seed '{port}' has shape {list(shape)}, and '{name}' {list(needed)}."
                )
        return self._given_seeds

    def _screen(self, name: str, claim: object, objective: Objective) -> TensorResult | None:
        """The result for a gradient that cannot be compared, and otherwise None."""
        finite = is_finite(claim)
        if not finite and not objective.is_singular(name):
            return TensorResult("failed")
        if name in self._manifest.estimated:
            return TensorResult("estimated")
        if not isinstance(claim, np.ndarray):
            return _UNDECIDED
        # Where the outputs themselves are partly infinite, the gradient's finite entries are all there is.
        return None if finite or (np.isfinite(claim).any() and not objective.is_finite()) else _UNDECIDED

    def _run(self, point: Point, feeds: Values, *, first: bool) -> Values:
        """The training model's outputs, once its interface has been found right."""
        subject = self._subject
        try:
            outputs = subject.run(feeds)
            written = subject.as_written(feeds, outputs) if first else outputs
        except RunError as error:
            if self._request.source is not None:
                self._run_source(feeds)  # If that fails too, the compiler is not to blame.
            raise _Broken(f"The forward graph runs, but the training model does not: {error}.") from error
        for name, port in subject.claims.items():
            _require_like(name, outputs[port], point.tape[name])
        if fault := steps.fault_in_state(self._manifest, subject.ports, written, outputs):
            raise _Broken(fault)
        for name, port in self._manifest.gradients.items():
            if len({subject.types[name], subject.types[port]} - {None}) > 1:
                raise _Broken(f"The gradient of '{name}' is {subject.types[port]}, unlike the tensor itself.")
        if first and self._request.source is not None:
            self._require_source_outputs(feeds, written)
        return outputs

    def _run_source(self, feeds: Values, *, optimize: bool = True) -> Values:
        assert self._request.source is not None
        return run_in_turn([open_model(self._request.source, self._scratch, optimize=optimize)], feeds)

    def _require_source_outputs(self, feeds: Values, outputs: Values) -> None:
        try:
            expected = self._run_source(feeds)
        except RunError:  # It may hold an operator that only the compiler makes runnable, such as Gradient.
            return
        random = random_tensors(self._subject.graph)
        changed = differing((name for name in expected if name not in random), outputs, expected)
        if changed:  # Fusions round differently, and a quantizer or an ArgMax magnifies that.
            outputs = self._subject.run_files(feeds, optimize=False)
            changed = differing(changed, outputs, self._run_source(feeds, optimize=False))
        if changed:
            raise _Broken(f"The output {quoted(changed)} differs from that of the source model.")


def _require_like(name: str, gradient: object, tensor: object) -> None:
    found, wanted = (
        ", ".join(f"{array.dtype}{list(array.shape)}" for array in tensors(value))
        for value in (gradient, tensor)
    )
    if found != wanted:
        raise _Broken(f"The gradient of '{name}' is {found}, and the tensor itself {wanted}.")


def _severity(result: TensorResult) -> tuple[int, float]:
    return _SEVERITY.index(result.verdict), result.error or 0
