"""Checks a model of any mode: its views by finite differences, and then the file itself against those."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.passes.modes.examples import one_example
from onnx_autodiff.passes.modes.jacobians import TOO_LARGE
from onnx_autodiff.passes.reverse_views import returned_tangents, reverse_views
from onnx_autodiff.runtime.check import points
from onnx_autodiff.runtime.check.derivatives.compare import ZERO
from onnx_autodiff.runtime.check.gradcheck import Request, gradcheck
from onnx_autodiff.runtime.check.inputs import user
from onnx_autodiff.runtime.check.modes.rows import EXAMPLES, example_at, joined
from onnx_autodiff.runtime.check.outputs import differing, halved
from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.check.tape.instrumented import inline_calls, is_random
from onnx_autodiff.runtime.check.tape.values import Values, dot, each, is_finite, noise, norm
from onnx_autodiff.runtime.check.under_test import (
    ModelUnderTest,
    copy_of,
    defaults_beside,
    open_graph,
    run_in_turn,
)
from onnx_autodiff.runtime.engine.child_process import Progress
from onnx_autodiff.runtime.engine.ort import RunError

# Of the two sides of the adjoint identity, as a fraction of the size that either usually has.
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 5e-2
_LARGE_ENTRIES = 2**21
_STATUSES = ("passed", "inconclusive", "failed")
_SUBJECTS = {"forward": "tangents", "jacobian": "Jacobians", "hvp": "HVPs", "hessian": "Hessians"}


def check_any_mode(request: Request, scratch: Path, progress: Progress) -> Report:
    whole = copy_of(request.model)
    manifest = Manifest.from_metadata(whole.metadata_props)
    if manifest.mode == "reverse" and not manifest.per_example:
        return gradcheck(replace(request, loaded=whole), scratch, progress)
    for port in whole.graph.inputs if (defaults := defaults_beside(request.model)) else ():
        if port.name in defaults and port.dtype is not None:
            port.const_value = ir.Tensor(defaults[port.name].astype(port.dtype.numpy()))
            whole.graph.register_initializer(port)
    with np.errstate(all="ignore"):
        return _ModeCheck(request, whole, scratch).report(progress)


class _ModeCheck:
    def __init__(self, request: Request, whole: ir.Model, scratch: Path) -> None:
        self._request, self._whole, self._model, self._scratch = request, whole, whole, scratch
        self._axes = Manifest.from_metadata(whole.metadata_props).example_axes
        if self._axes:
            one_example(model := copy_of(whole))
            self._model = model
        self._manifest = manifest = Manifest.from_metadata(self._model.metadata_props)
        self._random = np.random.default_rng(0)
        self._given: list[Values] = []
        if request.inputs is not None:
            optional = {*manifest.seeds.values(), *manifest.tangents.values(), *whole.graph.initializers}
            required = [str(x.name) for x in whole.graph.inputs if x.name not in optional]
            given = user.conform(request.inputs, list(whole.graph.inputs), required)
            given = {name: x for name, x in given.items() if name not in manifest.tangents.values()}
            sizes = [given[name].shape[axis] for name, axis in self._axes.items() if name in required]
            count = min(sizes, default=1)
            self._given = [example_at(given, self._axes, i, count) for i in range(min(count, EXAMPLES))]

    def report(self, progress: Progress) -> Report:
        views, reports = list(reverse_views(lambda: copy_of(self._model), self._manifest)), []
        for view in views:
            if not self._given and _has_large_matrices(self._model, self._manifest):
                _fix_batch_at_one(view)
            ports = {x.name for x in view.graph.inputs}
            inputs = {name: x for name, x in self._given[0].items() if name in ports} if self._given else None
            source = self._request.source if view is views[0] else None
            request = replace(self._request, model=view, source=source, inputs=inputs)
            reports.append(gradcheck(request, self._scratch, progress))
        report = _merged(self._manifest, reports)
        if TOO_LARGE in report.reason:
            return Report(
                "inconclusive", f"On the check's inputs, {TOO_LARGE}. Give smaller ones with --inputs."
            )
        inline_calls(inlined := copy_of(self._model))
        if report.status == "failed" or any(map(is_random, inlined.graph.all_nodes())):
            return report
        try:
            tested = ModelUnderTest([views[-1]], None, None, self._scratch)
            examples = self._examples(tested)
        except RunError:
            return report  # The gradcheck has said so.
        # Derivatives that are zero but for rounding give nothing to hold the tangents to.
        is_verified = report.status == "passed" or reports[-1].compared > 0
        try:
            fault = self._fault_in_tangents(tested, examples[0]) if is_verified else None
            fault = fault or self._fault_in_rows(examples)
        except RunError as error:
            fault = f"The forward graph runs, but the model does not: {error}."
        return report if fault is None else replace(report, status="failed", reason=fault)

    def _examples(self, tested: ModelUnderTest) -> list[Values]:
        """Return feeds for the model of one example, or without `--per-example` for one whole batch."""
        examples, manifest = self._given, self._manifest
        if not examples:
            recipe = points.synthetic_point(tested)[0]
            variants = range(0, 2 * EXAMPLES if self._axes else 1, 2)
            examples = [points.feeds_of(tested, replace(recipe, variant=variant)) for variant in variants]
        found: list[Values] = []
        for feeds in examples:
            tape, ports = tested.record(feeds), manifest.seeds | manifest.tangents
            feeds = {
                port: each(lambda x: noise(self._random, x), tape[x]) for x, port in ports.items()
            } | feeds
            shared = {name: x for name, x in found[0].items() if name not in self._axes} if found else {}
            found.append(feeds | shared)
        return found

    def _run(self, model: ir.Model, feeds: Sequence[Values]) -> list[Values]:
        session = open_graph(model, self._scratch, optimize=True)
        return [run_in_turn([session], x) for x in feeds]

    def _fault_in_tangents(self, tested: ModelUnderTest, feeds: Values) -> str | None:
        """The view ran the transpose of the tangents' graph. This runs that itself: u . J t = J' u . t."""
        if not self._manifest.tangents:
            return None
        (outputs,), view = self._run(self._model, [feeds]), tested.manifest
        tangents = {y: outputs[port] for y, port in returned_tangents(self._manifest).items()}
        seeds = {y: each(lambda x: noise(self._random, x), t) for y, t in tangents.items()}
        results = tested.run_files(feeds | {view.seeds[y]: u for y, u in seeds.items()}, optimize=True)
        gradients = {port: results[view.gradients[x]] for x, port in self._manifest.tangents.items()}
        if not all(map(is_finite, [*gradients.values(), *(results[y] for y in seeds if y in results)])):
            return None
        if infinite := [y for y, t in tangents.items() if not is_finite(t)]:
            return f"The tangent of {quoted(infinite)} is not finite."
        pairs = [(seeds[y], t) for y, t in tangents.items()], [(feeds[x], g) for x, g in gradients.items()]
        if not all(isinstance(x, np.ndarray) for side in pairs for pair in side for x in pair):
            return None
        forward, backward = (sum(dot(*pair) for pair in side) for side in pairs)
        size = sum(norm(x) for side in pairs for _, x in side)
        is_rounded = tested.is_float16 or tested.is_quantized
        if abs(forward - backward) <= (_HALF_TOLERANCE if is_rounded else _TOLERANCE) * size:
            return None
        return f"The tangents give a slope of {forward:.4g} where the verified gradients give {backward:.4g}."

    def _fault_in_rows(self, examples: Sequence[Values]) -> str | None:
        if not self._axes:
            return None
        rows = self._run(self._model, examples)
        (found,) = self._run(self._whole, [joined(examples, self._axes)])
        expected = joined(rows, self._axes, like=found)
        if self._manifest.mixed_precision:
            found, expected = halved(found), halved(expected)
        changed = differing(expected, found, expected)
        return f"In a batch, {quoted(changed)} is not what its examples give alone." if changed else None


def _has_large_matrices(model: ir.Model, manifest: Manifest) -> bool:
    """Whether they are large even without their dynamic axes, with whose square they grow."""
    rows = [*manifest.jacobians.values(), *manifest.hessians.values()]
    blocks = [y for y in model.graph.outputs if any(y.name in row.values() for row in rows)]
    return sum(math.prod(n for n in y.shape or () if isinstance(n, int)) for y in blocks) > _LARGE_ENTRIES


def _fix_batch_at_one(view: ir.Model) -> None:
    for port in view.graph.inputs:
        if port.shape and not isinstance(port.shape[0], int):
            port.shape = ir.Shape([1, *port.shape[1:]])


def _merged(manifest: Manifest, reports: Sequence[Report]) -> Report:
    subject = _SUBJECTS.get(manifest.mode)
    *first, last = reports
    if subject is not None:
        last = replace(last, reason=f"From the {subject}: {last.reason}")
    if not first:
        return last
    if last.tensors and all(result is ZERO for result in last.tensors.values()):
        # As for a Relu network's input. Unlike a gradient of zero, that hides nothing before it.
        last = replace(
            last, status="passed", reason="The second derivatives are zero, as finite differences are."
        )
    second = {f"{name} (second order)": result for name, result in last.tensors.items()}
    return Report(
        max((first[0].status, last.status), key=_STATUSES.index),
        f"{first[0].reason} {last.reason}",
        first[0].tensors | second,
        first[0].compared + last.compared,
        [*first[0].not_compared, *last.not_compared],
    )
