"""What `autodiff train` says about a run before it starts. Each function returns its warnings."""

from __future__ import annotations

from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.cli.views.sharing import advice
from onnx_autodiff.cli.views.summary import note_choice
from onnx_autodiff.compiler.messages import counted, quoted
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.runtime.checkpoints.identity import adjustments
from onnx_autodiff.runtime.checkpoints.resume import Record, Saved
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.step.plan import Plan


def introduce(console: Console, compiled: Compiled, plan: Plan, data: Dataset) -> list[str]:
    weights = compiled.choice.wrt
    console.note(
        "Training",
        f"{counted(len(weights), 'tensor')}, {counted(sum(x.size or 0 for x in weights), 'parameter')}, "
        f"with {compiled.options.optimizer}",
        f"{counted(plan.examples, 'example')} in batches of {plan.batch_size:,}: "
        f"{counted(plan.epochs, 'epoch')} of {counted(plan.steps_per_epoch, 'step')}",
    )
    note_choice(console, compiled)
    if shared := advice(compiled.choice.tying_candidates, compiled.choice.aliases):
        console.note("Sharing", shared[0], *["`autodiff inspect` lists the rest"][: len(shared) - 1])
    if data.fixed_batch not in (None, plan.batch_size):
        console.note("Batches", f"The model takes {data.fixed_batch:,} at a time, so each is run in parts")
    if data.zeroed:
        console.note("State", f"{quoted(data.zeroed)} is not in the data, so each example starts from zeros")
    warnings = []
    if compiled.statistics and plan.batch_size == 1:
        warnings.append(
            "BatchNormalization takes its statistics from one example at a time, which may leave the layers "
            "before it no gradient. Use a larger --batch-size, or --batch-norm frozen."
        )
    if plan.warmup > plan.updates:
        warnings.append(f"The run has {counted(plan.updates, 'update')}, so it ends within its --warmup.")
    return warnings


def introduce_resumption(console: Console, saved: Saved, record: Record, plan: Plan) -> list[str]:
    lines = [f"after step {saved.steps:,} of {plan.steps:,}", *adjustments(saved.record.run, record.run)]
    if saved.record.data is None:
        lines.append("The checkpoint has no fingerprint of its data, so only their number was compared")
    console.note("Resuming", *lines)
    if saved.steps >= plan.steps:
        unused = "The checkpoint has reached --epochs, so the new lr or --clip-norm changes nothing."
        return [unused] if adjustments(saved.record.run, record.run) else []
    if plan.depends_on_length and saved.record.epochs != plan.epochs:
        return [f"The learning rate was planned for --epochs {saved.record.epochs}, so it will jump."]
    return []


def introduce_ranks(console: Console, compiled: Compiled, plan: Plan, ranks: int, shares: int) -> list[str]:
    reduced = compiled.manifest.reduce.keys() - {compiled.manifest.loss}
    console.note("Ranks", f"{ranks} share each batch, and average {counted(len(reduced), 'tensor')}")
    if shares >= ranks:
        return []
    enough = ranks * plan.batch_size // shares
    return [f"A batch has work for only {shares} of the {ranks} ranks. Use --batch-size {enough}."]
