"""Compares the gradients of a model with `--precision int8` with those of its verified float32 form."""

from __future__ import annotations

import math
from dataclasses import replace

from onnx_autodiff.runtime.check.report import Report
from onnx_autodiff.runtime.check.tape.values import Values, dot
from onnx_autodiff.runtime.check.under_test import ModelUnderTest

_LEAST_COSINE = 0.8


def cosine(tested: ModelUnderTest, feeds: Values, outputs: Values) -> float | None:
    """Return that of all gradients together, given the float32 `outputs` for `feeds`."""
    if not tested.has_integer_products:
        return None
    rounded = tested.run_with_rounding(feeds)
    pairs = [(rounded[port], outputs[port]) for port in tested.gradient_names.values()]
    lengths = math.sqrt(sum(dot(a, a) for a, _ in pairs) * sum(dot(b, b) for _, b in pairs))
    return sum(dot(a, b) for a, b in pairs) / lengths if lengths else None


def reported(report: Report, found: float | None) -> Report:
    if found is None or report.status != "passed":
        return report
    finding = f"In int8, the gradient has a cosine of {found:.3f} with that in float32."
    if found >= _LEAST_COSINE:
        return replace(report, reason=f"{report.reason} {finding}", cosine=found)
    reason = f"{finding} Leave --precision int8 out."
    return replace(
        report, status="inconclusive", reason=reason, cosine=found if math.isfinite(found) else None
    )
