"""`autodiff compile`, the default command."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from onnx_autodiff.cli.commands import flags
from onnx_autodiff.cli.commands.flags import PATH
from onnx_autodiff.cli.commands.help import GroupedCommand
from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.options import Options


@click.command(
    "compile",
    cls=GroupedCommand,
    short_help="Compile MODEL, check the gradients and write OUT. The default command.",
)
@flags.model_argument
@click.option("-o", "--output", type=PATH, metavar="OUT", required=True, help="The training model to write.")
@flags.selection_flags
@flags.mode_flags
@click.option("--expose", multiple=True, metavar="NAME", help="Return this inner tensor as an output too.")
@flags.derivative_flags
@flags.adapter_flags
@flags.step_flags
@click.option("--backward", type=PATH, metavar="FILE", help="Split: OUT runs forward, and FILE backward.")
@click.option(
    "--update", type=PATH, metavar="FILE", help="Split a step: OUT gives gradients, FILE applies them."
)
@flags.layout_flags
@flags.check_flags
@click.option("--no-check", is_flag=True, help="Skip the numerical check.")
@click.option("--depfile", type=PATH, metavar="FILE", help="List the files that were read, for Make.")
@click.option("-v", "--verbose", is_flag=True, help="Show each stage with its time and node count.")
@click.option("--dump", type=PATH, metavar="DIR", help="Write the model after each stage into DIR.")
@flags.with_console
def compile_command(
    console: Console,
    model: str,
    output: Path,
    backward: Path | None,
    update: Path | None,
    inputs: Path | None,
    strict: bool,
    no_check: bool,
    depfile: Path | None,
    verbose: bool,
    dump: Path | None,
    **shaping: Any,
) -> None:
    """Compile MODEL into a training model, check its gradients on onnxruntime, and write it to OUT.

    \b
        autodiff model.onnx -o train.onnx --wrt 'head.*'
        autodiff model.onnx -o step.onnx --loss cross-entropy --optimizer adamw,lr=1e-4

    MODEL is a file, a folder or hf://OWNER/REPO. NAME is an exact name, or else a glob over names and
    aliases. Flags that take one may be repeated.
    """
    if no_check and (strict or inputs):
        raise UsageError(f"{'--strict' if strict else '--inputs'} is for the check, which --no-check skips.")
    options = Options.parse(**shaping, split=backward is not None, replicated=update is not None)

    from onnx_autodiff.cli.views.summary import summarize
    from onnx_autodiff.cli.views.tracing import CompileView
    from onnx_autodiff.runtime.jobs.compile import Checking, compile_to_files
    from onnx_autodiff.runtime.jobs.compiled_files import CompiledFiles

    files = CompiledFiles(output, backward or update, depfile)
    checking, view = None if no_check else Checking(inputs, strict), CompileView(console, verbose=verbose)
    summarize(console, *compile_to_files(model, options, files, checking, view, dump))
