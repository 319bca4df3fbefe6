"""Warnings about a run that is about to start."""

from __future__ import annotations

from onnx_autodiff.compiler.messages import counted
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.runtime.checkpoints.identity import adjustments
from onnx_autodiff.runtime.checkpoints.resume import Record, Saved
from onnx_autodiff.runtime.step.plan import Plan


def about_plan(compiled: Compiled, plan: Plan, ranks: int, shards: int) -> list[str]:
    warnings = []
    if compiled.statistics and plan.batch_size == 1:
        warnings.append(
            "BatchNormalization takes its statistics from one example at a time, which may leave the layers "
            "before it no gradient. Use a larger --batch-size, or --batch-norm frozen."
        )
    if plan.warmup > plan.updates:
        warnings.append(f"The run has {counted(plan.updates, 'update')}, so it ends within its --warmup.")
    if shards < ranks:
        enough = ranks * plan.batch_size // shards
        warnings.append(
            f"A batch has work for only {shards} of the {ranks} ranks. Use --batch-size {enough}."
        )
    return warnings


def about_resuming(saved: Saved, record: Record, plan: Plan) -> list[str]:
    if saved.steps >= plan.steps:
        unused = "The checkpoint has reached --epochs, so the new lr or --clip-norm changes nothing."
        return [unused] if adjustments(saved.record.run, record.run) else []
    if plan.depends_on_length and saved.record.epochs != plan.epochs:
        return [f"The learning rate was planned for --epochs {saved.record.epochs}, so it will jump."]
    return []
