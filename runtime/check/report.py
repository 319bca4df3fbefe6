"""What the numerical check found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from onnx_autodiff.compiler.messages import listing, quoted

Verdict = Literal["passed", "failed", "undecided", "estimated", "unchecked"]
Status = Literal["passed", "failed", "inconclusive"]
_EXAMPLES_SHOWN = 2


@dataclass(frozen=True)
class TensorResult:
    """The verdict on one gradient, its error as a fraction of its norm, and why it did not pass."""

    verdict: Verdict
    error: float | None = None
    reason: str = ""


@dataclass(frozen=True)
class Omission:
    """Something that the check did not compare, and why."""

    kind: Literal["gradient", "branch", "update", "outputs"]
    name: str
    reason: str


@dataclass(frozen=True)
class Report:
    """The outcome, a few sentences that explain it, and a result for each gradient that was reached."""

    status: Literal["passed", "failed", "inconclusive"]
    reason: str
    tensors: dict[str, TensorResult] = field(default_factory=dict)
    compared: int = 0  # The gradients that passed or failed.
    not_compared: list[Omission] = field(default_factory=list)
    # With `--precision int8`: between all its gradients and those in float32.
    cosine: float | None = None


def summarize(
    tensors: Mapping[str, TensorResult], omissions: Sequence[Omission] = (), also: str = ""
) -> Report:
    """Return the report for these results.

    `omissions` are those besides gradients, and `also` is a sentence on what else was found right.
    """

    def having(*verdicts: Verdict) -> list[str]:
        return [name for name, result in tensors.items() if result.verdict in verdicts]

    def report(status: Status, *sentences: str) -> Report:
        reason = " ".join(filter(None, sentences))
        return Report(status, reason, dict(tensors), len(having("passed", "failed")), omitted)

    skipped = having("undecided", "estimated", "unchecked")
    omitted = [*(Omission("gradient", name, tensors[name].reason) for name in skipped), *omissions]
    if failed := having("failed"):
        listed = listing([f"'{name}' ({tensors[name].reason})" for name in failed])
        return report("failed", f"Finite differences contradict the gradient of {listed}.")
    if undecided := having("undecided"):
        reason = tensors[undecided[0]].reason
        alike = quoted([name for name in undecided if tensors[name].reason == reason])
        doubt = f"The gradient of {alike} could not be decided: {reason}. Give other inputs with --inputs."
        return report("inconclusive", doubt, f"{len(having('passed'))} of {len(tensors)} gradients match.")
    if not (passed := len(having("passed"))):
        return report("inconclusive", "No gradient was compared.", _counted(omitted))
    matches = f"{passed} {'gradient matches' if passed == 1 else 'gradients match'} finite differences."
    return report("passed", matches, also, _counted(omitted))


def _counted(omitted: Sequence[Omission]) -> str:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for omission in omitted:
        groups[omission.kind, omission.reason].append(f"'{omission.name}'")
    parts = []
    for (kind, reason), names in groups.items():
        plural = "" if len(names) == 1 else "es" if kind == "branch" else "s"
        counted = f"{len(names)} {kind}{plural} ({listing(names, _EXAMPLES_SHOWN)}: {reason})"
        parts.append(f"the {kind} ({reason})" if kind in ("update", "outputs") else counted)
    return f"Not compared: {'; '.join(parts)}." if parts else ""
