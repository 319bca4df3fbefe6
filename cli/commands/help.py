"""Groups the flags in `--help` by purpose."""

from __future__ import annotations

import click

SECTIONS = {
    "Files": "data state output backward update depfile predictions log plot",
    "Reading the data": "column encoding processor max-length set augment",
    "The run": "epochs batch-size seed checkpoint resume",
    "Validation": "validate keep metric patience",
    "What to differentiate": "mode per-example wrt of freeze stop-gradient allow-unused expose",
    "Adapters, heads and shared weights": "lora adapter save-adapter merge quantized new-head tie untie",
    "Loss and optimizer": (
        "loss teacher optimizer lr-scale warmup schedule clip-norm accumulate batch-norm dropout"
    ),
    "Derivatives": "ties straight-through gradient custom-ops",
    "Speed and memory": (
        "provider threads precision tune memory-budget stitch save recompute weights size stitching"
    ),
    "The numerical check": "inputs strict no-check",
    "Reporting": "json quiet verbose dump debug help",
}


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = {max(x.opts, key=len): x for x in self.get_params(ctx) if isinstance(x, click.Option)}
        for title, names in SECTIONS.items():
            members = (options[f"--{name}"] for name in names.split() if f"--{name}" in options)
            if rows := [row for option in members if (row := option.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows)
