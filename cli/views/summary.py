"""What a compile tells the user when it is done."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from onnx_autodiff.cli.views.console import Console, aligned
from onnx_autodiff.cli.views.sharing import advice, changes
from onnx_autodiff.cli.views.verdict import announce
from onnx_autodiff.compiler.messages import abridged, counted, listing
from onnx_autodiff.passes.base.compiled import Compiled, Tensor

if TYPE_CHECKING:
    from onnx_autodiff.runtime.check.report import Report

_MOST_ROWS = 8
_MOST_NAMES = 3
_MODE_KEYS = ("mode", "per_example", "tangents", "output_tangents", "jacobians", "hvps", "hessians")


def summarize(console: Console, compiled: Compiled, written: Sequence[Path], report: Report | None) -> None:
    trained = compiled.choice.wrt
    feeds = compiled.required_inputs
    console.note("Wrote", ", ".join(map(str, written)), colour="green")
    console.note(
        "Gradients" if compiled.manifest.gradients or compiled.manifest.applied else "For",
        _total(trained),
        *_rows(trained),
    )
    if (manifest := compiled.manifest).mode != "reverse" or manifest.per_example:
        results = [Tensor.of(y, {}) for y in compiled.model.graph.outputs if y.name in manifest.derivatives]
        console.note("Results", *_rows(results))
    note_choice(console, compiled)
    if shared := changes(compiled.choice.sharing) + advice(
        compiled.choice.tying_candidates, compiled.choice.aliases
    ):
        console.note("Sharing", *_shortened(shared))
    console.note("Feed", *_rows(feeds) or ["nothing"])
    if compiled.options.weights == "inputs":
        files = "file" if compiled.update_model is None else "files"
        console.note(
            "Note", f"Also feed the {counted(len(compiled.defaults), 'tensor')} of the .safetensors {files}."
        )
    if compiled.backward_model is not None:
        console.note(
            "Note",
            "Run the forward model, then feed the backward one its seeds, inputs and saved outputs by name.",
            "Each has its own copy of the weights, so feed new values to both.",
        )
    if compiled.update_model is not None:
        reduced = counted(len(compiled.manifest.reduce), "tensor")
        console.note(
            "Note",
            f"Run the gradient model on each replica, and average the {reduced} of the manifest's `reduce`.",
            "Feed those to the update model, and its state outputs to both.",
        )
    for warning in compiled.warnings:
        console.warn(warning)
    if report is None:
        console.note("Check", "skipped")
    else:
        announce(console, report)
    console.result(
        {
            "files": list(map(str, written)),
            "wrt": list(map(asdict, trained)),
            "left_out": compiled.choice.left_out,
            "doubtful": compiled.choice.doubtful,
            "sharing": asdict(compiled.choice.sharing),
            "accidents": asdict(compiled.choice.tying_candidates),
            "feed": list(map(asdict, feeds)),
            "seeds": compiled.manifest.seeds,
            "gradients": compiled.manifest.gradients,
            **{key: getattr(manifest, key) for key in _MODE_KEYS},
            "warnings": compiled.warnings,
            "check": report and asdict(report),
        }
    )


def note_choice(console: Console, compiled: Compiled) -> None:
    """Name the weights that are left out, and those that are trained in doubt."""
    if compiled.choice.left_out:
        console.note("Left out", *_by_reason(compiled.choice.left_out, compiled.choice.aliases))
    if compiled.choice.doubtful:
        doubts = _by_reason(compiled.choice.doubtful, compiled.choice.aliases)
        console.note("In doubt", *doubts, "These are trained. --freeze NAME keeps one as it is.")


def _total(tensors: Sequence[Tensor]) -> str:
    parameters = sum(tensor.size or 0 for tensor in tensors)
    total = counted(len(tensors), "tensor")
    return f"{total}, {counted(parameters, 'parameter')}" if parameters else total


def _rows(tensors: Sequence[Tensor]) -> list[str]:
    shown = _MOST_ROWS - (len(tensors) > _MOST_ROWS)
    return abridged(aligned((x.label, x.signature) for x in tensors), shown)


def _by_reason(left_out: Mapping[str, str], aliases: Mapping[str, str]) -> list[str]:
    groups: dict[str, list[str]] = defaultdict(list)
    for name, reason in left_out.items():
        groups[reason].append(aliases.get(name, name))
    return _shortened([f"{reason}: {listing(names, _MOST_NAMES)}" for reason, names in groups.items()])


def _shortened(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_ROWS else [*lines[:_MOST_ROWS], "`autodiff inspect` lists the rest"]
