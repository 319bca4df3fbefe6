"""`autodiff inspect`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from onnx_autodiff.cli.commands.flags import (
    adapter_flags,
    cost_flags,
    derivative_flags,
    model_argument,
    selection_flags,
    with_console,
)
from onnx_autodiff.cli.commands.help import GroupedCommand
from onnx_autodiff.cli.views.console import Console, aligned
from onnx_autodiff.cli.views.sharing import advice, changes
from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.messages import counted
from onnx_autodiff.compiler.options import Options

if TYPE_CHECKING:
    from onnx_autodiff.passes.base.compiled import Tensor
    from onnx_autodiff.passes.reporting.call_tree import Branch, Saved
    from onnx_autodiff.passes.reporting.inspection import Inspection, Obstacle


@click.command(
    "inspect",
    cls=GroupedCommand,
    short_help="Show what would be trained and why, and what blocks a gradient.",
)
@model_argument
@selection_flags
@derivative_flags
@adapter_flags
@cost_flags
@click.option(
    "--size", multiple=True, metavar="NAME=N", help="Estimate memory with this size of a dynamic axis."
)
@click.option("--stitching", is_flag=True, help="Also show each graph, and what each --stitch would save.")
@with_console
def inspect_command(
    console: Console, model: str, size: Sequence[str], stitching: bool, **shaping: Any
) -> None:
    """Show MODEL's inputs, outputs and weights, what would be trained and why, and what blocks a gradient.

    \b
        autodiff inspect model.onnx --lora rank=8
    """
    options, sizes = Options.parse(**shaping), dict(map(_named_size, size))

    from onnx_autodiff.compiler.files.load import load_model
    from onnx_autodiff.compiler.hub.companions import with_tied_embeddings
    from onnx_autodiff.compiler.hub.location import locate
    from onnx_autodiff.passes.reporting.inspection import inspect_model

    location = locate(model, quiet=console.quiet)
    file, options = location.file, with_tied_embeddings(options, location)
    with console.progress("Inspecting"):
        found = inspect_model(load_model(file), options, sizes)
    opsets = ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())
    console.report(model, [f"{counted(found.nodes, 'node')}; opsets: {opsets}"])
    for heading, lines in _sections(found, stitching=stitching, is_sized=bool(sizes)).items():
        if lines:
            console.report(heading, lines)
    console.report("It does not compile as it is." if found.obstacles else "Nothing blocks a gradient.")
    console.result(asdict(found))


def _named_size(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    if not (name and number.isdecimal() and len(number) < 10):
        raise UsageError(f"--size takes NAME=N, such as batch=8, not '{text}'.")
    return name, int(number)


def _activations(saved: Saved | None, *, explain: bool) -> list[str]:
    if saved is None or (saved.unknown and not explain):
        return []
    if saved.unknown:
        return [f"{_saved(saved)}. Give the dynamic sizes with --size NAME=N for an estimate."]
    return [f"{saved.bytes / 2**20:,.1f} MiB in {counted(saved.tensors, 'tensor')}"]


def _sections(found: Inspection, *, stitching: bool, is_sized: bool) -> dict[str, list[str]]:
    trained = [weight for weight in found.weights if weight.trained]
    left_out = [weight for weight in found.weights if not weight.trained]
    weights = {weight.name for weight in trained}
    aliases = {weight.name: weight.alias for weight in found.weights if weight.alias}
    parameters = counted(sum(weight.size or 0 for weight in trained), "parameter")
    return {
        "Inputs": _table(found.inputs),
        "Outputs": _table(found.outputs),
        f"Trained: {counted(len(trained), 'weight')}, {parameters}": aligned(
            (weight.label, weight.signature, weight.reason) for weight in trained
        ),
        "Trained in doubt, unless you --freeze them": aligned(
            (weight.label, weight.signature, weight.doubt) for weight in trained if weight.doubt
        ),
        "Left out": aligned((weight.label, weight.signature, weight.reason) for weight in left_out),
        "Tied and untied": changes(found.sharing),
        "Perhaps copied or merged by the exporter": advice(found.accidents, aliases),
        "Other gradients": _table([tensor for tensor in found.wrt if tensor.name not in weights]),
        "Seeded": _table(found.of),
        "Graphs, and what each --stitch saves in one run of each (the top graph with --backward)": [
            line for branch in found.graphs if stitching for line in _branch(branch)
        ],
        "Activations held for the backward pass": _activations(
            found.activations, explain=stitching or is_sized
        ),
        "Warnings": found.warnings,
        "What blocks a gradient": [line for obstacle in found.obstacles for line in _explained(obstacle)],
    }


def _table(tensors: Sequence[Tensor]) -> list[str]:
    return aligned((tensor.label, tensor.signature) for tensor in tensors)


def _branch(branch: Branch) -> list[str]:
    facts = [f"'{output}' is '{origin}'" for output, origin in branch.aliases.items()]
    facts += [f"modifies '{name}'" for name in branch.modifies]
    facts += ["random"] * branch.random + ["has a side effect"] * branch.side_effect
    heading = branch.name + (f", run by {branch.run_by}" if branch.run_by else "")
    savings = aligned((f"  {strategy}", _saved(saved)) for strategy, saved in branch.saved.items())
    return ["    " * branch.depth + line for line in ["; ".join([heading, *facts]), *savings]]


def _saved(saved: Saved | None) -> str:
    if saved is None:
        return "cannot save all that it needs"
    sizes = [counted(saved.bytes, "byte")] * (saved.tensors > saved.unknown)
    sizes += [f"{saved.unknown:,} of dynamic size"] * bool(saved.unknown)
    return f"{counted(saved.tensors, 'tensor')}: {' and '.join(sizes)}" if sizes else "nothing"


def _explained(obstacle: Obstacle) -> list[str]:
    return [*obstacle.reason.split("\n"), *(f"  {node}" for node in obstacle.nodes)]
