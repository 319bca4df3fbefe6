"""What a job makes of the check's report."""

from __future__ import annotations

from dataclasses import asdict

from onnx_autodiff.compiler.errors import CheckFailed
from onnx_autodiff.runtime.check.report import Report


def require_pass(report: Report, *, strict: bool, consequence: str = "") -> None:
    if report.status == "failed":
        raise CheckFailed(f"The check failed. {report.reason}{consequence}", asdict(report))
    if report.status == "inconclusive" and strict:
        finding = f"The check is inconclusive, which --strict forbids. {report.reason}"
        raise CheckFailed(finding + consequence, asdict(report))
