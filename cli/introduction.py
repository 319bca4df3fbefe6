"""What `autodiff train` says about a run before it starts. Each function returns its warnings."""

from __future__ import annotations

from onnx_autodiff.cli.console import Console, counted
from onnx_autodiff.cli.sharing import advice
from onnx_autodiff.cli.train import Request
from onnx_autodiff.passes.job import Job
from onnx_autodiff.runtime.resume import Saved
from onnx_autodiff.runtime.schedule import Plan


def introduce(console: Console, request: Request, job: Job, plan: Plan, saved: Saved | None) -> list[str]:
    weights = [value.const_value for value in job.selection.wrt if value.const_value is not None]
    console.note(
        "Training",
        f"{counted(len(weights), 'tensor')}, {counted(sum(x.size for x in weights), 'parameter')}, "
        f"with {job.options.optimizer}",
        f"{counted(plan.examples, 'example')} in batches of {plan.batch_size:,}: "
        f"{counted(plan.epochs, 'epoch')} of {counted(plan.steps_per_epoch, 'step')}",
    )
    if shared := advice(job.accidents, job.aliases):
        console.note("Sharing", shared[0], *["`autodiff inspect` lists the rest"][: len(shared) - 1])
    warnings = []
    if saved is not None:
        console.note("Resuming", f"after step {saved.history.steps:,} of {plan.steps:,}")
        if plan.depends_on_length and saved.epochs != plan.epochs and saved.history.steps < plan.steps:
            warnings.append(f"The learning rate was planned for --epochs {saved.epochs}, so it will jump.")
    elif request.resume:
        warnings.append(f"There is no checkpoint in '{request.checkpoint}' yet, so this starts afresh.")
    if plan.warmup > plan.updates:
        warnings.append(f"The run has {counted(plan.updates, 'update')}, so it ends within its --warmup.")
    return warnings


def introduce_ranks(console: Console, job: Job, plan: Plan, ranks: int, shares: int) -> list[str]:
    reduced = job.manifest.reduce.keys() - {job.manifest.loss}
    console.note("Ranks", f"{ranks} share each batch, and average {counted(len(reduced), 'tensor')}")
    if shares >= ranks:
        return []
    enough = ranks * plan.batch_size // shares
    return [f"A batch has work for only {shares} of the {ranks} ranks. Use --batch-size {enough}."]
