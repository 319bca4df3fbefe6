"""`autodiff evaluate`."""

from __future__ import annotations

from typing import Any

import click

from onnx_autodiff.cli.commands import flags
from onnx_autodiff.cli.commands.flags import PATH
from onnx_autodiff.cli.commands.help import GroupedCommand
from onnx_autodiff.cli.views.console import Console, aligned
from onnx_autodiff.compiler.messages import counted


@click.command("evaluate", cls=GroupedCommand, short_help="Measure MODEL on data, and write its predictions.")
@flags.model_argument
@flags.data_flags
@click.option("--predictions", type=PATH, metavar="FILE.csv", help="Write a row for each example.")
@click.option("--plot", type=PATH, metavar="FILE.png", help="Draw the confusion matrix. Needs matplotlib.")
@flags.loss_flags
@click.option("--of", multiple=True, metavar="NAME", help="The tensor that the loss judges, or is.")
@flags.engine_flags
@flags.with_console
def evaluate_command(console: Console, **given: Any) -> None:
    """Measure MODEL on data, with the loss and the metrics that `autodiff train` would use.

    \b
        autodiff evaluate tuned/ --data test.csv --predictions answers.csv --plot confusion.png
    """
    from onnx_autodiff.cli.views.training import JobView, metric_text
    from onnx_autodiff.runtime.jobs.evaluate import evaluate
    from onnx_autodiff.runtime.jobs.requests import Evaluating
    from onnx_autodiff.runtime.measure.metrics import METRICS

    found = evaluate(Evaluating.parse(**given), JobView(console))
    if found["files"]:
        console.note("Wrote", ", ".join(found["files"]), colour="green")
    rows = [(name, metric_text(name, found[name])) for name in METRICS if name in found]
    console.report(counted(found["examples"], "example"), aligned(rows))
    console.result(found)
