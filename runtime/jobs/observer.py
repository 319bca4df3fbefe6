"""What a job tells its caller while it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.passes.runner import StageReport
from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.checkpoints.history import History
from onnx_autodiff.runtime.data.dataset import Dataset
from onnx_autodiff.runtime.step.plan import Plan


@dataclass(frozen=True)
class Outline:
    """A run that is about to start."""

    compiled: Compiled
    plan: Plan
    data: Dataset
    held_out: Dataset | None
    ranks: int


class Observer:
    """This one shows nothing."""

    quiet = True

    def note(self, label: str, lines: Sequence[str]) -> None:
        """A choice that the job made."""

    def warn(self, message: str) -> None:
        pass

    def staged(self, stage: StageReport) -> None:
        """A stage of the compiler has ended."""

    def planned(self, outline: Outline) -> None:
        pass

    def checked(self, report: Report) -> None:
        pass

    def progress(self, task: str) -> contextlib.AbstractContextManager[Callable[[int, int], None]]:
        """Yield a callback for how much is done, and of how much."""
        return contextlib.nullcontext(lambda done, total: None)

    @contextlib.contextmanager
    def training(
        self, history: History, plan: Plan
    ) -> Iterator[tuple[Callable[[], None], Callable[[], None]]]:
        """Yield the callbacks for the end of each step and of each epoch."""
        yield lambda: None, lambda: None
