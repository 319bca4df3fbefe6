"""Compiles in view: with progress, `--verbose` and `--dump`."""

from __future__ import annotations

import time
from pathlib import Path

from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.gc_pause import collector_paused
from onnx_autodiff.compiler.graph.graphs import all_nodes
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.passes.pipeline import STAGE_COUNT, compile_source
from onnx_autodiff.passes.runner import Runner, StageReport


@collector_paused()
def run_traced(
    console: Console, model: Path, options: Options, *, verbose: bool, dump: Path | None
) -> Compiled:
    with console.progress("Compiling") as advance:

        def show(stage: StageReport) -> None:
            advance(stage.number, STAGE_COUNT)
            if verbose:
                console.note("Stage", f"{stage.name:20} {stage.seconds:7.3f} s {stage.nodes:9,} nodes")

        start, source = time.perf_counter(), load_model(model)
        show(StageReport(0, "load", time.perf_counter() - start, sum(1 for _ in all_nodes(source.model))))
        return compile_source(source, options, Runner(source, show, dump))
