"""`autodiff check`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import click

from onnx_autodiff.cli.commands.flags import PATH, check_flags, with_console
from onnx_autodiff.cli.commands.help import GroupedCommand
from onnx_autodiff.cli.views.console import Console, aligned
from onnx_autodiff.cli.views.verdict import announce


@click.command("check", cls=GroupedCommand)
@click.argument("model", type=PATH, metavar="OUT")
@click.option("--backward", type=PATH, metavar="FILE", help="The backward model, if OUT is a forward model.")
@click.option("--update", type=PATH, metavar="FILE", help="The update model, if OUT is a gradient model.")
@check_flags
@with_console
def check_command(
    console: Console,
    model: Path,
    backward: Path | None,
    update: Path | None,
    inputs: Path | None,
    strict: bool,
) -> None:
    """Check a compiled model again, tensor by tensor.

    \b
        autodiff check train.onnx --inputs batch.npz
    """
    from onnx_autodiff.runtime.check.check import check_files
    from onnx_autodiff.runtime.check.verdict import require_pass

    with console.progress("Checking") as advance:
        report = check_files(
            model, backward=backward, update=update, inputs=inputs, each_tensor=True, progress=advance
        )
    rows = [
        (
            name,
            result.verdict,
            result.reason or ("" if result.error is None else f"relative error {result.error:.1e}"),
        )
        for name, result in report.tensors.items()
    ]
    if rows and not console.quiet:
        console.report("Gradients", aligned(rows))
    others = [(x.kind, x.name, x.reason) for x in report.not_compared if x.kind != "gradient"]
    if others and not console.quiet:
        console.report("Not compared", aligned(others))
    require_pass(report, strict=strict)
    announce(console, report)
    console.result({"check": asdict(report)})
