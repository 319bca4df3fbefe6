"""The gradcheck from start to end, as it runs inside the child process."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.runtime.check import points, precision, steps
from onnx_autodiff.runtime.check.branches import Coverage, Missed
from onnx_autodiff.runtime.check.derivatives.compare import ZERO
from onnx_autodiff.runtime.check.inputs import user
from onnx_autodiff.runtime.check.inputs.synthetic import FLOATS, Recipe
from onnx_autodiff.runtime.check.judge import Broken, DoesNotRun, Judge, Results, Trial
from onnx_autodiff.runtime.check.report import Omission, Report, TensorResult, summarize
from onnx_autodiff.runtime.check.sensitivity import Unsteady
from onnx_autodiff.runtime.check.source import SourceModel
from onnx_autodiff.runtime.check.tape.recording import TooLong
from onnx_autodiff.runtime.check.tape.values import Values
from onnx_autodiff.runtime.check.under_test import Checked, ModelUnderTest
from onnx_autodiff.runtime.check.update import compare as updates
from onnx_autodiff.runtime.data.hidden_probabilities import misread_tensors
from onnx_autodiff.runtime.engine.child_process import Progress
from onnx_autodiff.runtime.engine.ort import RunError, TooNew

_SEVERITY = ("estimated", "unchecked", "passed", "undecided", "failed")
_MOST_FORCED_POINTS = 16
_IN_A_MISSED_BRANCH = TensorResult("unchecked", reason="passing through a branch that never ran")


@dataclass(frozen=True)
class Job:
    """The model of a training run may lack some of the source's inputs and outputs."""

    source_inputs: Values
    # The forward model with all outputs and the loss, if the run's own skips tokens.
    reference: Checked | None


@dataclass(frozen=True)
class Request:
    model: Checked
    source: Path | None
    backward: Path | None = None
    inputs: Values | None = None
    each_tensor: bool = False
    update: Checked | None = None
    weights: Path | None = None
    job: Job | None = None
    # A copy of `model`, since reading a large one again takes seconds.
    loaded: ir.Model | None = None


def gradcheck(request: Request, scratch: Path, progress: Progress) -> Report:
    """Return the report of a check in this process, with no time limit."""
    with np.errstate(all="ignore"):
        try:
            return _GradCheck(request, scratch, progress).report()
        except Broken as fault:
            return Report("failed", str(fault))
        except Unsteady as doubt:
            return Report("inconclusive", str(doubt))
        except TooNew as error:
            return Report("inconclusive", f"{error}.")
        except RunError as error:
            inputs = "synthetic inputs" if request.inputs is None else "these inputs"
            advice = " Give real ones with --inputs." if request.inputs is None else ""
            return Report("inconclusive", f"The model did not run on {inputs}: {error}.{advice}")


class _GradCheck:
    def __init__(self, request: Request, scratch: Path, progress: Progress) -> None:
        files = [request.model, *filter(None, [request.backward])]
        self._tested = tested = ModelUnderTest(
            files, request.update, request.weights, scratch, request.loaded
        )
        self._source = None if request.source is None else SourceModel(request.source, tested, scratch)
        self._job, reference = request.job, request.job.reference if request.job else None
        self._reference = None if reference is None else SourceModel(reference, tested, scratch)
        self._progress = progress
        self._given, seeds = None, {}
        if request.inputs is not None:
            required = [str(port.name) for port in tested.required]
            self._given = user.conform(request.inputs, tested.ports, required)
            seeds = {x: self._given.pop(x) for x in tested.manifest.seeds.values() if x in self._given}
        self._judge = Judge(tested, seeds, each_tensor=request.each_tensor)
        self._coverage = Coverage(tested.switches)
        self._results: Results = {}
        self._recipe: Recipe | None = None
        self._weights: Values = {}  # In place of the layers of zeros.
        self._omissions: list[Omission] = []
        self._doubts: list[str] = []

    def report(self) -> Report:
        tested, done = self._tested, itertools.count(1)
        self._progress(0, len(tested.gradient_names))
        trial = self._first_trial()
        # No other point can excuse these: training would start from this one.
        lasting = self._judge.not_finite(trial, excuse_outputs=self._given is None)
        feeds = trial.point.feeds
        if weights := points.in_place_of_zeros(tested, trial.point):
            lasting = self._judge.in_float16(trial) | lasting
            del trial  # Two tapes would double the memory.
            trial = self._with_weights(feeds, weights)
        self._count(trial, lambda: self._progress(next(done), len(tested.gradient_names)))
        updated, cosine = self._compare_update(trial), precision.cosine(tested, trial.feeds, trial.outputs)
        del trial
        self._try_other_points(feeds)
        unverified = [name for name in self._coverage.unverified() if self._results[name].verdict == "passed"]
        results = self._results | dict.fromkeys(unverified, _IN_A_MISSED_BRANCH)
        results |= {name: max(result, results[name], key=_severity) for name, result in lasting.items()}
        report = summarize(results, [*self._coverage.omissions(), *self._omissions], self._also(updated))
        report = precision.reported(report, cosine)
        if report.status == "passed" and self._doubts:
            return replace(report, status="inconclusive", reason=" ".join(self._doubts))
        return report

    def _also(self, updated: bool) -> str:
        half = ["The float16 model agrees with its float32 copy."] * self._tested.is_float16
        return " ".join(half + ["The optimizer's update matches its formula."] * updated)

    def _first_trial(self) -> Trial:
        """Return a run at the model's own weights, where the files as written are tried too."""
        tested, manifest = self._tested, self._tested.manifest
        if self._given is None:
            self._recipe, point = points.synthetic_point(tested)
        else:
            point = points.at(tested, self._given)
        for source in filter(None, (self._reference, self._source)):
            source.run_ahead(self._for_source(point.feeds))
        try:
            trial = self._judge.run(point, first=True)
            # A run loads its model as written right after this, and a large one takes seconds.
            written = trial.outputs if self._job and tested.is_large else self._as_written(trial)
        except DoesNotRun:
            if self._source is not None:  # If that fails too, the compiler is not to blame.
                self._source.run(self._job.source_inputs if self._job else point.feeds)
            raise
        if fault := steps.fault_in_state(manifest, tested.ports, written, trial.outputs):
            raise Broken(fault)
        for name, port in manifest.gradients.items():
            if len({tested.types[name], tested.types[port]} - {None}) > 1:
                raise Broken(f"The gradient of '{name}' is {tested.types[port]}, unlike the tensor itself.")
        if changed := self._changed_outputs(trial, trial.outputs if tested.rounds_on_purpose else written):
            raise Broken(f"The output {quoted(changed)} differs from that of the source model.")
        judged = {
            entry["of"]: point.tape[entry["of"]]
            for entry in manifest.losses.values()
            if entry["of"] in point.tape.slots
        }
        self._doubts += misread_tensors(manifest.losses, judged)
        return trial

    def _changed_outputs(self, trial: Trial, written: Values) -> list[str] | None:
        """Compare with the source. Its kernels may refuse inputs that their decompositions accept."""
        source, job, feeds = self._source, self._job, self._for_source(trial.feeds)
        if (reference := self._reference) is not None:
            if changed := reference.changed_outputs(feeds, written, partial=True):
                return changed
            if source is None or (changed := source.differences_from(reference, feeds)) is not None:
                return changed
        elif source is None:
            return None
        elif (changed := source.changed_outputs(feeds, written, partial=job is not None)) is not None:
            return changed
        for recipe in [replace(self._recipe, floats=x) for x in FLOATS] if self._recipe else []:
            with contextlib.suppress(RunError):
                source.run(feeds := points.feeds_of(self._tested, recipe))
                other = self._judge.run(points.at(self._tested, feeds))
                outputs = other.outputs if self._tested.rounds_on_purpose else self._as_written(other)
                return source.changed_outputs(other.feeds, outputs)
        self._omissions.append(Omission("outputs", "source", "the source model does not run"))
        return None

    def _for_source(self, feeds: Values) -> Values:
        return feeds if self._job is None else self._job.source_inputs | feeds

    def _as_written(self, trial: Trial) -> Values:
        try:
            return self._tested.as_written(trial.feeds, trial.outputs)
        except RunError as error:
            raise DoesNotRun(f"The forward graph runs, but the training model does not: {error}.") from error

    def _with_weights(self, feeds: Values, weights: Values) -> Trial:
        """Return a run with other weights, unless the model is not defined for them."""
        with contextlib.suppress(RunError):
            trial = self._judge.run(points.at(self._tested, feeds | weights))
            if trial.objective.is_finite():
                self._weights = weights
                return trial
        return self._judge.run(points.at(self._tested, feeds))

    def _count(
        self, trial: Trial, advance: Callable[[], None] = lambda: None, only: Sequence[str] = ()
    ) -> None:
        """Compare the gradients at one point, and merge the results with those of earlier ones."""
        found = self._judge.results(trial, only or list(self._tested.gradient_names), advance)
        undecided = {name for name, result in found.items() if result.verdict == "undecided"}
        if not only and not (self._results and undecided):
            missed = {
                body: Missed(node, names, trial.point.feeds)
                for body, (node, names) in trial.objective.bypassed(self._tested.gradient_names).items()
            }
            self._coverage.add(trial.point.tape.entered, missed)
        for name, result in found.items():
            # Later points are odd ones: doubt there does not undo a pass.
            if name not in self._results or name not in undecided:
                self._results[name] = max(result, self._results.get(name, result), key=_severity)

    def _compare_update(self, trial: Trial) -> bool:
        """Return whether there is an optimizer whose arithmetic was compared."""
        if not self._tested.manifest.applied:
            return False
        if obstacle := updates.obstacle(self._tested.manifest, trial.outputs):
            self._omissions.append(Omission("update", "optimizer", obstacle))
            return False
        if fault := updates.fault(self._tested, trial.feeds, trial.outputs):
            raise Broken(fault)
        return True

    def _try_other_points(self, feeds: Values) -> None:
        """Look for what the first point could not show: repeated indices, other branches, zero gradients."""
        if any(result.verdict == "failed" for result in self._results.values()):
            return
        if self._given is not None and (repeats := points.with_repeats(self._tested, feeds)):
            self._try(feeds | repeats, otherwise=list(self._tested.gradient_names))
        if self._given is None:
            self._try_synthetic()
        self._force_branches()
        if self._given is not None and self._coverage.missed and self._tested.has_predictions:
            self._try_synthetic()

    def _try_synthetic(self) -> None:
        with contextlib.suppress(RunError):
            for variant, make in points.other_feeds(self._tested, self._recipe):
                zeros = [name for name, result in self._results.items() if result is ZERO and variant > 0]
                if not self._coverage.missed and not zeros:
                    return
                with contextlib.suppress(RunError):
                    if not self._try(make(), otherwise=zeros):
                        return

    def _force_branches(self) -> None:
        """Force the missed branches: all at once, then singly, since one may not fit its shapes."""
        coverage, tried = self._coverage, set()
        for _ in range(_MOST_FORCED_POINTS):
            bodies = tuple(filter(coverage.can_force, coverage.missed))
            choices = [bodies, *((body,) for body in bodies)]
            if not (choice := next((x for x in choices if x and x not in tried), None)):
                return
            tried.add(choice)
            with contextlib.suppress(Broken):
                self._try(coverage.forcing(choice), forced=True)

    def _try(self, feeds: Values, otherwise: Sequence[str] = (), *, forced: bool = False) -> bool:
        """Count a further point, if the model is defined there. Return False if the run would not end.

        All gradients are compared if it enters a missed branch, and `otherwise` only those.
        """
        try:
            point = points.at(self._tested, feeds | self._weights)
            is_new = not point.tape.entered.isdisjoint(self._coverage.missed)
            if (is_new or otherwise) and points.finite_fraction(self._tested, point) == 1:
                trial = self._judge.run(point)
                # A condition may be there to keep its branch off a pole.
                if not (forced and self._judge.not_finite(trial, excuse_outputs=False)):
                    self._count(trial, only=() if is_new else otherwise)
        except (RunError, Unsteady) as error:
            return not isinstance(error, TooLong)
        return True


def _severity(result: TensorResult) -> tuple[int, float]:
    return _SEVERITY.index(result.verdict), result.error or 0
