"""What the numerical check found."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["passed", "failed", "undecided", "estimated"]
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class TensorResult:
    """The verdict on one gradient, and its measured error as a share of its norm, where there is one."""

    verdict: Verdict
    error: float | None = None


@dataclass(frozen=True)
class Report:
    """The outcome, one sentence that explains it, and a result for each tensor whose gradient was reached."""

    status: Literal["passed", "failed", "inconclusive"]
    reason: str
    tensors: dict[str, TensorResult] = field(default_factory=dict)


def summarize(tensors: Mapping[str, TensorResult]) -> Report:
    def having(verdict: Verdict) -> list[str]:
        return [name for name, result in tensors.items() if result.verdict == verdict]

    if failed := having("failed"):
        listed = listing([f"'{name}' ({_fault(tensors[name])})" for name in failed])
        return Report("failed", f"Finite differences contradict the gradient of {listed}.", dict(tensors))
    if undecided := having("undecided"):
        reason = (
            f"The gradient of {quoted(undecided)} could not be decided, because the model has a kink or "
            "is not finite at these inputs: give others with --inputs."
        )
        return Report("inconclusive", reason, dict(tensors))
    passed, estimated = len(having("passed")), having("estimated")
    reason = f"{passed} {'gradient matches' if passed == 1 else 'gradients match'} finite differences"
    if estimated:
        reason += f"; that of {quoted(estimated)} is an estimate, checked only for shape, type and finiteness"
    return Report("passed", f"{reason}.", dict(tensors))


def quoted(names: Sequence[str]) -> str:
    return listing([f"'{name}'" for name in names])


def listing(items: Sequence[str]) -> str:
    hidden = len(items) - _NAMES_SHOWN
    return ", ".join(items[:_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _fault(result: TensorResult) -> str:
    return "not finite" if result.error is None else f"{result.error:.0%} off"
