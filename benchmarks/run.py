"""Times onnx-autodiff's training models beside PyTorch and other tools, and prints Markdown tables.

Exits with 1 if one of our models fails or disagrees with PyTorch. The workers' logs go to CACHE/logs.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from contenders import CONTENDERS
from contest import Contest
from processes import Failure
from report import Results, on_threads, render
from workloads import JOBS, WORKLOADS, Case

OURS = ["ours", "budget"]
PEERS = [name for name in CONTENDERS if name not in OURS]
CACHE = Path(__file__).resolve().parents[1] / "build/bench"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="workloads (default: all)")
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="default: both")
    add("--peers", nargs="+", choices=PEERS, default=PEERS, help="default: all; eager always runs")
    add("--threads", nargs="+", type=positive, default=[1, os.cpu_count()], help="default: 1, and all cores")
    add("--rounds", type=positive, help="timed rounds (default: from 5 to 41, by their length)")
    add("--profile", action="store_true", help="also print onnxruntime's time by operator and node")
    add("--cache", type=Path, default=CACHE, help="exports and the peers' files (default: build/bench)")
    return parser.parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def cases(name: str, options: argparse.Namespace, scratch: str) -> Iterator[Case]:
    counts, jobs = list(dict.fromkeys(options.threads)), [job for job in JOBS if job in options.jobs]
    if name == "memory":  # Its steps are long, so it takes the most threads on offer.
        counts, jobs = [max(counts)], ["step"]
    for threads in counts:
        for job in jobs:
            yield Case(name, job, threads, str(options.cache.resolve()), scratch)


def measure(name: str, options: argparse.Namespace, results: Results, profiles: list[str]) -> None:
    peers = [peer for peer in PEERS if peer in options.peers and peer != "eager"]
    names = OURS if name == "memory" else ["eager", "ours", *peers]
    with tempfile.TemporaryDirectory() as scratch, closing(Contest(names, options.rounds)) as contest:
        for case in cases(name, options, scratch):
            started = time.perf_counter()
            found = results[case] = contest.run(case)
            ratios = ", ".join(
                f"{x} {'none' if found[x].failure else format(found[x].ratio_to(found[names[0]]), '.2f')}"
                for x in names[1:]
            )
            spent = time.perf_counter() - started
            print(f"{name} {case.job}, {on_threads(case.threads)}: {ratios} ({spent:.0f} s)", file=sys.stderr)
            if options.profile and not found["ours"].failure:
                from profiling import profile  # It imports onnxruntime, which the driver otherwise spares.

                profiles.append(profile(case))


def main() -> int:
    options = parse_options()
    results: Results = {}
    profiles: list[str] = []
    broken: list[str] = []
    for name in options.only:
        try:
            measure(name, options, results, profiles)
        except Failure as failure:
            broken.append(f"{WORKLOADS[name].title} could not be measured: {failure}")
    print(render(results), *profiles, *broken, sep="\n\n")
    failed = any(found[name].failure for found in results.values() for name in OURS if name in found)
    return int(failed or bool(broken))


if __name__ == "__main__":
    sys.exit(main())
