"""All that the commands print. Text from a model passes through here, and comes out as plain text."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TextIO

import click

_LABEL_WIDTH = 10


@dataclass(frozen=True)
class Console:
    as_json: bool = False
    quiet: bool = False
    # For the ranks that leave all reporting to the first.
    mute: bool = False

    def result(self, content: Mapping[str, Any]) -> None:
        """The one object that `--json` prints."""
        if self.as_json:
            click.echo(json.dumps(content, indent=2))

    def report(self, heading: str, lines: Iterable[str] = ()) -> None:
        """A section of what the user asked to see, on standard output."""
        if not self.as_json:
            body = [f"  {printable(line)}".rstrip() for line in lines]
            _write(sys.stdout, [click.style(printable(heading), bold=True), *body, *([""] if body else [])])

    def note(self, label: str, *lines: str, colour: str = "cyan") -> None:
        if not self.quiet:
            _write(sys.stderr, _labelled(label, lines, colour))

    def warn(self, message: str) -> None:
        if not self.mute:
            _write(sys.stderr, _labelled("Warning", [message], "yellow"))

    def fail(self, message: str, details: Mapping[str, Any]) -> None:
        text = "\n".join(map(printable, message.split("\n")))
        _write(sys.stderr, [f"{click.style('Error:', fg='red', bold=True)} {text}"])
        self.result({"error": message, **details})

    @contextlib.contextmanager
    def progress(self, task: str) -> Iterator[Callable[[int, int], None]]:
        """Yield a callback for how much is done of how much."""
        with self.bar(task) as show:
            yield lambda done, total: show(done, total, "")

    @contextlib.contextmanager
    def bar(self, task: str) -> Iterator[Callable[[int, int, str], None]]:
        """Like `progress`, with a remark. Only a terminal gets the bar, and notes appear above it."""
        if self.quiet or not sys.stderr.isatty():
            yield lambda done, total, remark: None
            return
        from rich import console, progress

        columns = task, progress.BarColumn(), progress.MofNCompleteColumn(), "{task.fields[remark]}"
        terminal = console.Console(stderr=True, soft_wrap=True)
        with progress.Progress(
            *columns, progress.TimeRemainingColumn(), console=terminal, transient=True
        ) as bar:
            entry = bar.add_task(task, total=None, remark="")
            yield lambda done, total, remark: bar.update(entry, completed=done, total=total, remark=remark)


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a name cannot command the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """Rows in columns. Unlike a table that fits the window, this never cuts or wraps a name."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _labelled(label: str, lines: Sequence[str], colour: str) -> list[str]:
    margins = [click.style(label.ljust(_LABEL_WIDTH), fg=colour, bold=True)] + [" " * _LABEL_WIDTH] * len(
        lines
    )
    return [margin + printable(line) for margin, line in zip(margins, lines, strict=False)]


def _write(stream: TextIO, lines: Iterable[str]) -> None:
    encoding = stream.encoding or "utf-8"
    text = "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)
    click.echo(text, stream, color=stream.isatty() and not os.environ.get("NO_COLOR"))
