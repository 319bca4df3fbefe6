"""Compiles a model, checks the result, and only then publishes its files."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.gc_pause import collector_paused
from onnx_autodiff.compiler.graph.graphs import all_nodes
from onnx_autodiff.compiler.hub.companions import with_tied_embeddings
from onnx_autodiff.compiler.hub.destination import require_onnx_name
from onnx_autodiff.compiler.hub.location import locate
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.passes.pipeline import compile_source, stage_count
from onnx_autodiff.passes.runner import Runner, StageReport
from onnx_autodiff.runtime.check.check import check_files, refuse_mixing
from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.check.verdict import require_pass
from onnx_autodiff.runtime.jobs.compiled_files import CompiledFiles
from onnx_autodiff.runtime.jobs.observer import Observer


class Checking(NamedTuple):
    inputs: Path | None
    strict: bool


def compile_to_files(
    model: str,
    options: Options,
    files: CompiledFiles,
    checking: Checking | None,
    observer: Observer,
    dump: Path | None,
) -> tuple[Compiled, list[Path], Report | None]:
    """Return the result, the files that were written, and the check's report."""
    require_onnx_name(files.model)
    location = locate(model, quiet=observer.quiet)
    compiled = compile_file(location.file, with_tied_embeddings(options, location), observer, dump)
    doubts = refuse_mixing(compiled, checking.inputs if checking else None)
    compiled = replace(compiled, warnings=[*compiled.warnings, *doubts])
    is_comparable = not (options.changes_outputs or (compiled.examples and compiled.examples.ranks_vary))
    report, second = None, files.second_model
    with files.drafted(compiled, [checking.inputs] if checking and checking.inputs else []) as drafts:
        if checking is not None:
            with observer.progress("Checking") as advance:
                report = check_files(
                    drafts[files.model],
                    source=location.file if is_comparable else None,
                    backward=drafts[second] if second and options.split else None,
                    update=drafts[second] if second and options.replicated else None,
                    inputs=checking.inputs,
                    weights=location.file,
                    progress=advance,
                )
            if doubts and report.status == "passed":
                report = replace(report, status="inconclusive", reason=f"{doubts[0]} {report.reason}")
            require_pass(report, strict=checking.strict, consequence=" Nothing was written.")
    return compiled, list(drafts), report


@collector_paused()
def compile_file(file: Path, options: Options, observer: Observer, dump: Path | None = None) -> Compiled:
    with observer.progress("Compiling") as advance:

        def watch(stage: StageReport) -> None:
            advance(stage.number, stage_count(options))
            observer.staged(stage)

        start, source = time.perf_counter(), load_model(file)
        watch(StageReport(0, "load", time.perf_counter() - start, sum(1 for _ in all_nodes(source.model))))
        return compile_source(source, options, Runner(source, watch, dump))
