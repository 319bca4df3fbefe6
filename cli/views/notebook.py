"""The console of the Python functions: warnings are Python's, and a notebook gets a line of progress."""

from __future__ import annotations

import contextlib
import datetime
import sys
import time
import warnings
from collections.abc import Callable, Iterator

from onnx_autodiff.cli.views.console import Console

# A notebook's front end slows down under more output.
_REDRAW_SECONDS = 0.5
_BAR_WIDTH, _LINE_WIDTH = 24, 90


class PythonConsole(Console):
    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)

    def note(self, label: str, *lines: str, colour: str = "cyan") -> None:
        if self._draws_lines:
            _redraw("")
        super().note(label, *lines, colour=colour)

    @contextlib.contextmanager
    def bar(self, task: str) -> Iterator[Callable[[int, int, str], None]]:
        if not self._draws_lines:
            with super().bar(task) as show:
                yield show
            return
        _redraw(task)
        try:
            yield _Line(task).show
        finally:
            _redraw("")

    @property
    def _draws_lines(self) -> bool:
        """A carriage return needs no widgets, and so works in every kind of notebook."""
        return not self.quiet and "ipykernel" in sys.modules and not sys.stderr.isatty()


class _Line:
    def __init__(self, task: str) -> None:
        self._task, self._drawn_at = task, 0.0
        self._start: tuple[float, int] | None = None

    def show(self, done: int, total: int, remark: str) -> None:
        now = time.monotonic()
        since, before = self._start = self._start or (now, done)
        if now - self._drawn_at < _REDRAW_SECONDS:
            return
        self._drawn_at = now
        bar = ("#" * (_BAR_WIDTH * done // max(total, 1))).ljust(_BAR_WIDTH, "-")
        left = datetime.timedelta(seconds=round((now - since) * (total - done) / max(done - before, 1)))
        _redraw(f"{self._task} {bar} {done:,}/{total:,} {remark} {f'{left} left' if done > before else ''}")


def _redraw(text: str) -> None:
    print(f"\r{text.ljust(_LINE_WIDTH)}", end="" if text else "\r", file=sys.stderr, flush=True)
