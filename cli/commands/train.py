"""`autodiff train`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import click
from click.core import ParameterSource

from onnx_autodiff.cli.commands import flags
from onnx_autodiff.cli.commands.flags import PATH
from onnx_autodiff.cli.commands.help import GroupedCommand
from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.compiler.options import KEEP_MODES, SCHEDULES
from onnx_autodiff.runtime.ranks.base import Ranks


@click.command("train", cls=GroupedCommand, short_help="Fine-tune MODEL on your data, and write TUNED.")
@flags.model_argument
@flags.tuned_flag
@flags.data_flags
@click.option("--augment", metavar="flip,crop", help="Change each picture at random.")
@click.option(
    "--validate", metavar="FILE|F", help="Measure after each epoch: on data, or a held-out fraction."
)
@click.option("--keep", type=click.Choice(KEEP_MODES), help="The epoch to write.  [default: last]")
@click.option("--metric", metavar="NAME", help="What makes an epoch the best, such as f1.  [default: loss]")
@click.option("--patience", type=int, metavar="N", help="Stop after N epochs that were not the best.")
@click.option("--epochs", type=int, default=1, metavar="N", help="Resumed ones included.  [default: 1]")
@click.option("--seed", type=int, default=0, metavar="N", help="For shuffling, augmentation and dropout.")
@click.option(
    "--warmup", type=float, default=0.0, metavar="N|F", help="Updates, or their fraction, to reach lr."
)
@click.option(
    "--schedule",
    type=click.Choice(SCHEDULES),
    default="constant",
    metavar="NAME",
    help=f"How the rate goes on after the warm-up: {', '.join(SCHEDULES)}.",
)
@click.option("--checkpoint", type=PATH, metavar="DIR", help="Keep a checkpoint in this folder.")
@click.option("--resume", is_flag=True, help="Go on from the checkpoint, if there is one.")
@click.option("--log", type=PATH, metavar="FILE.csv", help="Write a row for each step.")
@click.option(
    "--plot", type=PATH, metavar="FILE.png", help="Draw the loss and the metrics. Needs matplotlib."
)
@flags.engine_flags
@flags.selection_flags
@flags.derivative_flags
@flags.adapter_flags
@flags.adapter_file_flags
@flags.step_flags
@flags.cost_flags
@click.option("--strict", is_flag=True, help="Let an inconclusive check fail.")
@click.option("--no-check", is_flag=True, help="Skip the numerical check of the gradients.")
@flags.with_console
def train_command(console: Console, **given: Any) -> None:
    """Fine-tune MODEL, and write TUNED: a model for inference, with MODEL's own interface.

    \b
        autodiff train hf://Xenova/all-MiniLM-L6-v2 --data intents.csv --validate 0.1 -o tuned/
        autodiff train smollm2/ --data chats.jsonl --lora rank=8 -o tuned/
        autodiff train resnet/ --data photos/ -o tuned/

    MODEL is a file, a folder or hf://OWNER/REPO. The data implies the head and the loss. Without --optimizer,
    text and pictures also get rates, a warm-up and a schedule that suit a pretrained model. Under mpiexec,
    the processes share each batch.
    """
    from onnx_autodiff.cli.views.training import JobView
    from onnx_autodiff.runtime.jobs.finetune import finetune
    from onnx_autodiff.runtime.jobs.requests import Training

    context = click.get_current_context()
    typed = {
        x: value for x, value in given.items() if context.get_parameter_source(x) != ParameterSource.DEFAULT
    }
    ranks = context.ensure_object(Ranks)
    view = JobView(console if ranks.is_first else Console(quiet=True, mute=True))
    if (result := finetune(Training.parse(**typed), view, ranks)) is not None:
        view.finished(result)
        console.result({key: value for key, value in asdict(result).items() if key != "losses"})
