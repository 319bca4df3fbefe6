"""Turns a compiled step and its data into a run that is ready to start."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import write_model
from onnx_autodiff.passes.job import Job
from onnx_autodiff.passes.steps.draws import key_draws
from onnx_autodiff.passes.steps.evaluation import build_evaluation
from onnx_autodiff.runtime.data import Dataset
from onnx_autodiff.runtime.fit import Run
from onnx_autodiff.runtime.history import History
from onnx_autodiff.runtime.schedule import Plan
from onnx_autodiff.runtime.session import Session
from onnx_autodiff.runtime.trainer import Trainer
from onnx_autodiff.runtime.validation import Validator

DEFAULT_BATCH_SIZE = 32


def choose_batch_size(asked: int | None, data: Dataset) -> int:
    if data.fixed_batch is None:
        return asked or DEFAULT_BATCH_SIZE
    if asked not in (None, data.fixed_batch):
        raise AutodiffError(
            f"The model's batch size is fixed at {data.fixed_batch}, so --batch-size cannot be {asked}. "
            "Use --accumulate for larger updates, or export the model with a dynamic batch axis."
        )
    return data.fixed_batch


@dataclass(frozen=True)
class Launcher:
    # Models pass through files here, since one may be too large for a protobuf in memory.
    scratch: Path
    threads: int | None
    provider: str | None

    def run(self, job: Job, data: Dataset, plan: Plan) -> Run:
        """This uses up `job.model`, whose outputs become the loss and the state alone."""
        graph, needed = job.model.graph, {job.manifest.loss, *job.manifest.state.values()}
        graph.outputs[:] = [value for value in graph.outputs if value.name in needed]
        keys, path = key_draws(job), self.scratch / "step.onnx"
        write_model(job.model, path, external=job.source.external)
        trainer = Trainer(path, threads=self.threads, provider=self.provider)
        return Run(trainer, job.manifest, keys, data, plan, History(plan.steps_per_epoch))

    def validator(self, job: Job, data: Dataset, batch_size: int) -> Validator:
        source, path = load_model(job.source.files[0]), self.scratch / "evaluation.onnx"
        evaluation = build_evaluation(source, job.options, job.manifest.state)
        write_model(evaluation.model, path, external=source.external)
        session = Session(path, threads=self.threads or 0, provider=self.provider)
        return Validator(session, evaluation, data, batch_size)
