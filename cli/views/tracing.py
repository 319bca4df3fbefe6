"""Shows a compile's progress and, with `--verbose`, its stages."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.passes.runner import StageReport
from onnx_autodiff.runtime.jobs.observer import Observer


class CompileView(Observer):
    def __init__(self, console: Console, *, verbose: bool) -> None:
        self._console, self._verbose, self.quiet = console, verbose, console.quiet

    def progress(self, task: str) -> AbstractContextManager[Callable[[int, int], None]]:
        return self._console.progress(task)

    def staged(self, stage: StageReport) -> None:
        if self._verbose:
            self._console.note("Stage", f"{stage.name:20} {stage.seconds:7.3f} s {stage.nodes:9,} nodes")
