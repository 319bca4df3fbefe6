"""`autodiff export`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnx_autodiff.cli.commands import flags
from onnx_autodiff.cli.commands.flags import PATH
from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.options import Options

if TYPE_CHECKING:
    from onnx_autodiff.compiler.files.load import Source
    from onnx_autodiff.compiler.shapes.facts import Array


@click.command("export", short_help="Put trained weights back into MODEL, with adapters merged.")
@click.argument("model", type=PATH)
@click.option(
    "--state", type=PATH, metavar="FILE", required=True, help="A checkpoint, or an .npz or .safetensors file."
)
@click.option("-o", "--output", type=PATH, metavar="TUNED", required=True, help="The tuned model to write.")
@flags.adapter_flags
@flags.sharing_flags
@flags.with_console
def export_command(console: Console, model: Path, state: Path, output: Path, **shaping: Any) -> None:
    """Write MODEL with the weights in FILE, which is keyed by the training model's state inputs.

    Give the --lora, --new-head, --tie and --untie that the training model was compiled with.
    """
    options = Options.parse(**shaping)

    from onnx_autodiff.compiler.files.load import load_model
    from onnx_autodiff.runtime.checkpoints.file import read_state, state_file
    from onnx_autodiff.runtime.checkpoints.identity import require_same_shaping
    from onnx_autodiff.runtime.data.readers import array_files

    require_same_shaping(state, options)
    source, arrays = load_model(model), read_state(state)
    written = write_tuned(source, options, arrays, output, also_read=array_files(state_file(state)))
    console.note("Wrote", ", ".join(map(str, written)), colour="green")
    console.result({"files": list(map(str, written))})


def write_tuned(
    source: Source, options: Options, state: Mapping[str, Array], path: Path, also_read: Sequence[Path] = ()
) -> list[Path]:
    """Write the tuned model, all or nothing, and return its files. It uses up a freshly loaded `source`."""
    from onnx_autodiff.compiler.files.atomic import staged
    from onnx_autodiff.compiler.files.save import data_path, write_model
    from onnx_autodiff.passes.adapt.export import export_model

    if not path.name:
        raise AutodiffError(f"Cannot write '{path}': it is a folder. Name a file.")
    tuned = export_model(source, options, state)
    with staged([path, data_path(path)], inputs=[*source.files, *also_read]) as drafts:
        write_model(tuned, drafts[path], external=source.external)
        return [target for target, draft in drafts.items() if draft.exists()]
