"""Runs the passes in view: with progress, `--verbose` and `--dump`."""

from __future__ import annotations

import re
import time
from itertools import chain
from pathlib import Path

from onnx_autodiff.cli.console import Console
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import data_path, write_model
from onnx_autodiff.compiler.files.staging import staged
from onnx_autodiff.compiler.garbage import collector_paused
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.job import Job
from onnx_autodiff.passes.pipeline import PASSES, run_passes
from onnx_autodiff.passes.reporting.inspection import count_nodes

_NAME_WIDTH = max(map(len, PASSES))


@collector_paused()
def run_traced(console: Console, model: Path, options: Options, *, verbose: bool, dump: Path | None) -> Job:
    with console.progress("Compiling") as advance:
        start = time.perf_counter()
        job = Job(load_model(model), options)
        for number, name in enumerate(chain(["load"], run_passes(job))):
            seconds = time.perf_counter() - start
            advance(number, len(PASSES))
            if verbose:
                console.note("Pass", f"{name:{_NAME_WIDTH}} {seconds:7.3f} s {count_nodes(job):9,} nodes")
            if dump is not None:
                _dump(job, dump, f"{number:02}-{re.sub(r'[^a-z]+', '-', name)}")
            start = time.perf_counter()
    return job


def _dump(job: Job, folder: Path, stem: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise AutodiffError(f"Cannot create '{folder}': {error.strerror}. Give --dump a folder.") from error
    other_half = ".update.onnx" if job.options.replicated else ".backward.onnx"
    for model, suffix in zip(job.models, (".onnx", other_half), strict=False):
        path = folder / f"{stem}{suffix}"
        with staged([path, data_path(path)], inputs=job.source.files) as drafts:
            write_model(model, drafts[path], external=job.source.external)
