"""`autodiff train`: its flags."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from onnx_autodiff.cli.commands import flags
from onnx_autodiff.cli.commands.flags import PATH
from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.runtime.ranks.base import Ranks

_POSITIVE = click.IntRange(1, 2**31 - 1)


class Stopped(AutodiffError):
    """A signal ended the run."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.status = 128 + signal


@dataclass(frozen=True)
class Request:
    """The flags that do not shape the training model."""

    model: Path
    output: Path
    data: Path
    validate: Path | None
    epochs: int
    batch_size: int | None
    seed: int
    warmup: float
    schedule: str
    checkpoint: Path | None
    resume: bool
    provider: str | None
    threads: int | None
    log: Path | None
    plot: Path | None
    strict: bool
    no_check: bool

    def __post_init__(self) -> None:
        if self.no_check and self.strict:
            raise UsageError("--strict is for the check, which --no-check skips.")
        if self.resume and self.checkpoint is None:
            raise UsageError("--resume needs the --checkpoint DIR to resume from.")
        if not 0 <= self.warmup < math.inf or (self.warmup > 1 and self.warmup % 1):
            raise UsageError(f"--warmup is a number of updates or a fraction below 1, not {self.warmup:g}.")


@click.command("train", short_help="Fine-tune MODEL on a file of arrays, and write TUNED.")
@click.argument("model", type=PATH)
@click.option(
    "--data", type=PATH, metavar="FILE", required=True, help=".npz, .safetensors or a folder of .npy."
)
@click.option("-o", "--output", type=PATH, metavar="TUNED", required=True, help="The tuned model to write.")
@click.option(
    "--validate", type=PATH, metavar="FILE", help="Measure on this data, first and after each epoch."
)
@click.option("--epochs", type=_POSITIVE, default=1, metavar="N", help="Resumed ones included.  [default: 1]")
@click.option("--batch-size", type=_POSITIVE, metavar="N", help="[default: 32, or the model's fixed one]")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For shuffling and dropout.")
@click.option(
    "--warmup", type=float, default=0.0, metavar="N|F", help="Updates, or their share, to reach lr."
)
@click.option(
    "--schedule",
    type=click.Choice(["constant", "linear", "cosine"]),
    default="constant",
    show_default=True,
    help="How the learning rate falls after the warm-up.",
)
@click.option("--checkpoint", type=PATH, metavar="DIR", help="Keep a checkpoint in this folder.")
@click.option("--resume", is_flag=True, help="Go on from the checkpoint, if there is one.")
@click.option("--log", type=PATH, metavar="FILE.csv", help="Write a row for each step.")
@click.option("--plot", type=PATH, metavar="FILE.png", help="Draw the loss curve. Needs matplotlib.")
@click.option("--provider", metavar="NAME", help="onnxruntime's execution provider.  [default: cpu]")
@click.option("--threads", type=click.IntRange(1, 4096), metavar="N", help="[default: onnxruntime's choice]")
@flags.selection_flags
@flags.derivative_flags
@flags.adapter_flags
@flags.step_flags
@flags.cost_flags
@click.option("--strict", is_flag=True, help="Let an inconclusive check fail.")
@click.option("--no-check", is_flag=True, help="Skip the numerical check of the first batch.")
@flags.with_console
def train_command(console: Console, **given: Any) -> None:
    """Fine-tune MODEL, and write TUNED: an inference model with MODEL's own interface.

    The data holds one array for each input and target, with examples along axis 0. --optimizer defaults to
    adamw, and --loss to the one that the labels imply. Under mpiexec, the processes share each batch.
    """
    request = Request(**{field.name: given.pop(field.name) for field in fields(Request)})
    options = Options.parse(**given | {"optimizer": given["optimizer"] or "adamw"})

    ranks = click.get_current_context().ensure_object(Ranks)

    from onnx_autodiff.cli.commands.tuning import tune

    tune(console if ranks.is_first else Console(quiet=True, mute=True), request, options, ranks)
