"""The words for the numerical check's outcome."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnx_autodiff.cli.views.console import Console

if TYPE_CHECKING:
    from onnx_autodiff.runtime.check.report import Report


def announce(console: Console, report: Report) -> None:
    if report.status == "passed":
        console.note("Check", f"passed: {report.reason}", colour="green")
    else:
        console.warn(f"The check is {report.status}. {report.reason}")
