"""Measures a model on data, and writes its predictions."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import Any

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.atomic import require_writable, staged
from onnx_autodiff.compiler.gc_pause import collector_paused
from onnx_autodiff.passes.forward.evaluation import Evaluation, build_evaluation
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.runtime.checkpoints.history import Score
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.data.hidden_probabilities import correct_losses
from onnx_autodiff.runtime.engine.ort import RunError, Session
from onnx_autodiff.runtime.engine.providers import find_provider
from onnx_autodiff.runtime.jobs.observer import Observer
from onnx_autodiff.runtime.jobs.requests import Evaluating
from onnx_autodiff.runtime.measure.metrics import ClassMeter, Meter, ValueMeter, meter_for
from onnx_autodiff.runtime.measure.plot import plot_confusion, plot_scatter, require_plotting
from onnx_autodiff.runtime.measure.validation import Validator
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.tables.predictions import require_csv_name, write_predictions
from onnx_autodiff.runtime.tasks.choice import open_task
from onnx_autodiff.runtime.tasks.task import Task
from onnx_autodiff.runtime.tasks.text import TextTask


def evaluate(request: Evaluating, observer: Observer) -> dict[str, Any]:
    """Return `examples`, `loss`, the job's metrics, and the `files` and `warnings`."""
    find_provider(request.provider)
    if request.plot is not None:
        require_plotting(request.plot)
    with observer.progress("Reading"):
        task = open_task(
            request.model,
            [request.data],
            request.options,
            request.reading,
            trains=False,
            quiet=observer.quiet,
        )
    outputs = [path for path in (request.predictions, request.plot) if path is not None]
    require_writable(outputs, task.inputs, make_parents=True)
    if request.predictions is not None:
        require_csv_name(request.predictions)
    validator = _validator(request, task)
    for label, lines in task.notes.items():
        observer.note(label, lines)
    for warning in task.warnings:
        observer.warn(warning)
    try:
        with observer.progress("Evaluating") as advance:
            score = validator.score({}, advance=advance)
    except RunError as error:
        raise AutodiffError(
            f"The model cannot run {validator.data.name}: {error}. Check the data's shapes, and whether the "
            "model needs a certain --batch-size."
        ) from error
    _write(request, task, validator.meter, f"{task.model.location.name} on {validator.data.name}")
    measured = {
        name: value for name, value in (score or {}).items() if name != "accuracy" or value is not None
    }
    files = list(map(str, outputs))
    return {
        "examples": validator.data.examples,
        **finite(measured),
        "files": files,
        "warnings": task.warnings,
    }


def finite(score: Score) -> Score:
    """Return it with None for NaN and infinity, which JSON cannot hold."""
    return {name: x if x is not None and math.isfinite(x) else None for name, x in score.items()}


@collector_paused()
def _validator(request: Evaluating, task: Task) -> Validator:
    layout, source = task.layout(), task.model.load()
    evaluation = build_evaluation(source, task.options)
    (data,) = task.datasets(evaluation, layout)
    batch_size = request.batch_size or task.batch_size
    task.review_batches(min(batch_size, data.examples))
    if any(entry.get("assumed_logits") for entry in evaluation.manifest.losses.values()):
        evaluation = _with_probabilities_found(task, data, batch_size) or evaluation
    task.warnings += [*layout.warnings, *data.warnings, *evaluation.warnings]
    task.note_filled(data)
    decode = task.tokenizer.decode if isinstance(task, TextTask) and request.predictions else None
    meter = meter_for(evaluation, data, task.labels, decode)
    if request.predictions is not None and not meter.columns:
        raise AutodiffError(
            "--predictions needs one built-in loss that judges a class, a text or a few numbers."
        )
    if request.plot is not None and not isinstance(meter, ClassMeter | ValueMeter):
        raise AutodiffError("--plot shows classes or predicted numbers, and this job has neither.")
    evaluation.keep_scores(meter.reads_scores)
    session = Session(
        evaluation.model, threads=request.threads or 0, provider=find_provider(request.provider)
    )
    return Validator(session, evaluation.measures, data, batch_size, Ranks(), meter)


def _with_probabilities_found(task: Task, data: Dataset, batch_size: int) -> Evaluation | None:
    """Return another evaluation model, if the first batch shows probabilities that the graph hides."""
    compiled = None
    with contextlib.suppress(AutodiffError):  # A model that cannot be trained can still be measured.
        compiled = compile_source(task.model.load(), task.options)
    if compiled is None:
        return None
    losses, warnings = correct_losses(compiled, data.batch(data.first_rows(batch_size)))
    task.warnings += warnings
    return build_evaluation(task.model.load(), replace(task.options, loss=losses)) if warnings else None


def _write(request: Evaluating, task: Task, meter: Meter, title: str) -> None:
    if request.predictions is not None:
        columns, rows = meter.columns, meter.predictions()
        if task.example_files:
            columns = [*columns, "file"]
            rows = ([*row, file] for row, file in zip(rows, task.example_files, strict=True))
        write_predictions(request.predictions, columns, rows, inputs=task.inputs)
    if request.plot is None:
        return
    with staged([request.plot], inputs=task.inputs, make_parents=True) as drafts:
        if isinstance(meter, ClassMeter):
            truths, predictions = meter.pairs()
            labels = [
                str(meter.name_of(x))
                for x in range(max(truths.max(initial=0), predictions.max(initial=0)) + 1)
            ]
            plot_confusion(truths, predictions, labels, title, drafts[request.plot])
        elif isinstance(meter, ValueMeter):
            plot_scatter(*meter.pairs(), title, drafts[request.plot])
