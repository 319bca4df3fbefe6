"""The Markdown report, and the score."""

from trials import TRIALS
from verdicts import Outcome, Verdict

REQUIRED_PERCENT = 95
_LONGEST_REASON = 400

# By runtime, and then by trial.
Row = dict[str, dict[str, Verdict]]


def render(rows: dict[str, Row]) -> str:
    columns = [(runtime, trial) for runtime in _runtimes(rows) for trial in TRIALS]
    header = ["Model", *(f"{runtime}: source" if trial == "source" else trial for runtime, trial in columns)]
    lines, reasons = [_line(header), _line(["---"] * len(header))], []
    for model, row in rows.items():
        lines.append(_line([model, *(_cell(trial, row[runtime].get(trial)) for runtime, trial in columns)]))
        reasons += [
            f"- {model}, {runtime}, {trial}: {' '.join(verdict.reason.split())[:_LONGEST_REASON]}"
            for runtime, trial in columns
            if (verdict := row[runtime].get(trial)) and verdict.reason
        ]
    scores = [
        "{} runs {} of {} models and trains {} of those, with {} wrong.".format(
            runtime, run, len(rows), *rest
        )
        for runtime in _runtimes(rows)
        for run, *rest in [_score(rows, runtime)]
    ]
    return "\n\n".join("\n".join(part) for part in (lines, reasons, scores) if part)


def passes(rows: dict[str, Row]) -> bool:
    """Return whether every runtime trains enough models, and none wrongly.

    With no model that any runtime runs, nothing was shown.
    """
    scores = [_score(rows, runtime) for runtime in _runtimes(rows)]
    enough = all(100 * trained >= REQUIRED_PERCENT * run and not wrong for run, trained, wrong in scores)
    return enough and any(run for run, _, _ in scores)


def _score(rows: dict[str, Row], runtime: str) -> tuple[int, int, int]:
    """Return how many models the runtime runs, how many of those it trains, and how many wrongly."""
    cells = [row[runtime] for row in rows.values() if row[runtime]["source"].outcome is Outcome.OK]
    outcomes = [{verdict.outcome for verdict in verdicts.values()} for verdicts in cells]
    return len(outcomes), outcomes.count({Outcome.OK}), sum(Outcome.WRONG in found for found in outcomes)


def _runtimes(rows: dict[str, Row]) -> list[str]:
    return list(next(iter(rows.values())))


def _cell(trial: str, verdict: Verdict | None) -> str:
    if verdict is None:
        return ""
    return "differs" if trial == "source" and verdict.outcome is Outcome.WRONG else verdict.outcome.value


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
