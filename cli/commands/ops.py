"""`autodiff ops`."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict

import click

from onnx_autodiff.cli.commands.flags import with_console
from onnx_autodiff.cli.views.console import Console, aligned
from onnx_autodiff.compiler.messages import counted


@click.command("ops", short_help="List every operator, and how it is differentiated.")
@click.argument("patterns", nargs=-1, metavar="[GLOB]...")
@with_console
def ops_command(console: Console, patterns: tuple[str, ...]) -> None:
    """List every operator, or those that match a GLOB, and how each is differentiated.

    \b
        autodiff ops 'conv*'
    """
    from onnx_autodiff.passes.reporting.catalogue import catalogue

    entries = catalogue(patterns)
    rows = [
        (entry.name, f"{entry.method}: {entry.reason}" if entry.reason else entry.method) for entry in entries
    ]
    console.report(counted(len(entries), "operator"), aligned(rows))
    tally = Counter(entry.method for entry in entries)
    console.report(", ".join(f"{method}: {number}" for method, number in tally.most_common()))
    console.result({"operators": list(map(asdict, entries))})
