"""`autodiff export`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import click

from onnx_autodiff.cli.commands import flags
from onnx_autodiff.cli.commands.flags import PATH
from onnx_autodiff.cli.commands.help import GroupedCommand
from onnx_autodiff.cli.views.console import Console


@click.command(
    "export", cls=GroupedCommand, short_help="Put trained weights back into MODEL, with adapters merged."
)
@flags.model_argument
@click.option("--state", type=PATH, metavar="FILE", help="A checkpoint, or an .npz or .safetensors file.")
@flags.tuned_flag
@flags.processor_flag
@flags.adapter_flags
@flags.adapter_file_flags
@flags.sharing_flags
@flags.with_console
def export_command(console: Console, **given: Any) -> None:
    """Write MODEL with the weights in FILE, which is keyed by the training model's state inputs.

    \b
        autodiff export model.onnx --state checkpoints/ --lora rank=8 -o tuned.onnx
        autodiff export smollm2/ --adapter my-adapter/ -o tuned/

    Give the --lora, --new-head, --tie and --untie that the weights were trained with.
    """
    from onnx_autodiff.cli.views.training import note_merge
    from onnx_autodiff.runtime.jobs.export import export
    from onnx_autodiff.runtime.jobs.requests import Exporting

    done = export(Exporting.parse(**given), quiet=console.quiet)
    written = list(map(str, done.files))
    note_merge(console, done.merge_error)
    console.note("Wrote", ", ".join(written), colour="green")
    console.result({"files": written, "merge_error": done.merge_error and asdict(done.merge_error)})
