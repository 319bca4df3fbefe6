"""What a command makes of the numerical check's report."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

from onnx_autodiff.cli.views.console import Console
from onnx_autodiff.compiler.errors import AutodiffError

if TYPE_CHECKING:
    from onnx_autodiff.runtime.check.report import Report


class CheckFailed(AutodiffError):
    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.details = {"check": asdict(report)}


def require_pass(report: Report, *, strict: bool, consequence: str = "") -> None:
    if report.status == "failed":
        raise CheckFailed(f"The check failed. {report.reason}{consequence}", report)
    if report.status == "inconclusive" and strict:
        raise CheckFailed(
            f"The check is inconclusive, which --strict forbids. {report.reason}{consequence}", report
        )


def announce(console: Console, report: Report) -> None:
    if report.status == "passed":
        console.note("Check", f"passed: {report.reason}", colour="green")
    else:
        console.warn(f"The check is {report.status}. {report.reason}")
