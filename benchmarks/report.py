"""The results as Markdown."""

import os
import platform
import re
import statistics
import textwrap
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path

import contest
from contenders import CONTENDERS
from contest import Result
from workloads import JOBS, Case

Results = dict[Case, dict[str, Result]]

MIB = 2**20
REASON_LENGTH = 220
METHOD = f"""\
Each contender runs in a process of its own, on the same weights, batch and loss. Before anything is
timed, each gradient must be within {contest.GRADIENT_TOLERANCE:.0%} of autograd's in norm, and a step must
lower the loss as PyTorch's does. The contenders then take turns, and a figure is the median of the rounds'
ratios: of CPU time with one thread, and of wall time with more. Memory is the peak resident size of the
whole process. It includes Python, the libraries (PyTorch and transformers, or onnxruntime), loading the
model, weights, optimizer state and activations. It includes compiling only for torch.compile: the ONNX
tools compile in another process. Compile time is CPU time, without imports and without the check."""


def table(title: str, header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, *rows]]
    lines.insert(1, "|---" + "|--:" * (len(header) - 1) + "|")
    return "\n".join([f"### {title}", "", *lines])


def on_threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def render(results: Results) -> str:
    speed = {case: found for case, found in results.items() if case.name != "memory"}
    sections = [_hardware(), textwrap.fill(METHOD, 110)]
    counts = list(dict.fromkeys(case.threads for case in speed))
    for threads in counts:
        sections += _ratios(speed, threads, "time", _milliseconds, _time_ratio)
    if speed:
        sections += [
            *_ratios(speed, counts[0], "peak memory", _mebibytes, _memory_ratio),
            _compile_times(speed),
        ]
    sections += [_budget(case, found) for case, found in results.items() if case not in speed]
    return "\n\n".join([*sections, *_failures(results)])


def _hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "torch", "transformers"))
    processor = (
        f"{model[1] if model else platform.processor()} ({platform.machine()}), {os.cpu_count()} cores"
    )
    return f"{processor}, {platform.system()}, Python {platform.python_version()}, {versions}; float32."


def _ratios(results: Results, threads: int, what: str, absolute: Callable, ratio: Callable) -> Iterable[str]:
    for job, job_title in JOBS.items():
        chosen = {
            case: found for case, found in results.items() if (case.job, case.threads) == (job, threads)
        }
        if not chosen:
            continue
        names = [name for name in next(iter(chosen.values())) if name != "eager"]
        if what != "time":
            names = [name for name in names if name != "floor"]
        rows = (
            [case.workload.title, absolute(found["eager"])]
            + ["none" if found[x].failure else f"{ratio(found[x], found['eager']):.2f}" for x in names]
            for case, found in chosen.items()
        )
        title = f"{job_title}, {on_threads(threads)}: {what} as a ratio to PyTorch eager"
        yield table(title, ["Workload", *(CONTENDERS[name].title for name in ["eager", *names])], rows)


def _milliseconds(result: Result) -> str:
    value = 1000 * statistics.median(result.seconds)
    return f"{value:.{2 if value < 10 else 0}f} ms"


def _mebibytes(result: Result) -> str:
    return f"{result.facts['peak'] / MIB:.0f} MiB"


def _time_ratio(result: Result, baseline: Result) -> float:
    return result.ratio_to(baseline)


def _memory_ratio(result: Result, baseline: Result) -> float:
    return result.facts["peak"] / baseline.facts["peak"]


def _compile_times(results: Results) -> str:
    rows: dict[str, dict[str, str]] = {}
    for case, found in results.items():
        facts = found["ours"].facts
        cell = f"{facts['compile_seconds']:.1f} s, {facts['nodes']} nodes" if "nodes" in facts else "none"
        rows.setdefault(case.workload.title, {})[JOBS[case.job]] = cell
    header = ["Workload", *next(iter(rows.values()))]
    return table("Compile time", header, ([title, *cells.values()] for title, cells in rows.items()))


def _budget(case: Case, found: dict[str, Result]) -> str:
    held = 3 * sum(
        gradient.nbytes for gradient in case.arrays("onnx-gradients").values()
    )  # With two moments.

    def above(result: Result) -> float:
        return result.facts["peak"] - result.facts["idle"] - held

    def cells(result: Result) -> list[str]:
        memory = f"{above(result) / MIB:.0f} MiB ({above(result) / above(found['ours']):.2f})"
        return [_mebibytes(result), memory, f"{_milliseconds(result)} ({result.ratio_to(found['ours']):.2f})"]

    return table(
        f"Memory budget: {case.workload.title}, step with AdamW, {on_threads(case.threads)}",
        ["Model", "Peak", "Above libraries, weights and state", "Time"],
        ([CONTENDERS[name].title, *(["none"] * 3 if x.failure else cells(x))] for name, x in found.items()),
    )


def _failures(results: Results) -> list[str]:
    affected: dict[tuple[str, str], dict[str, None]] = {}
    for case, found in results.items():
        for name, result in found.items():
            if result.failure:
                reason = textwrap.shorten(result.failure, REASON_LENGTH, placeholder=" ...")
                affected.setdefault((CONTENDERS[name].title, reason), {})[f"{case.name} {case.job}"] = None
    lines = [
        f"- {title} ({', '.join(cases)}): {reason}" for (title, reason), cases in sorted(affected.items())
    ]
    return ["### Why some have no figure", "\n".join(lines)] if lines else []
