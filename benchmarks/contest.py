"""Starts the contenders on one workload, checks that they agree, and times them in turns."""

import math
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from contenders import CONTENDERS
from processes import Failure, Worker, interpreter
from workloads import Case

# Of each gradient's norm. Rounding moves a few units across a Relu's kink, so elements cannot be compared.
GRADIENT_TOLERANCE = 0.02
# Of the largest gradient's norm. Some gradients are zero but for rounding.
GRADIENT_NOISE = 1e-5
LOSS_TOLERANCE = 1e-4
# Of the fall in the loss over the first step.
UPDATE_TOLERANCE = 0.05
SHORTEST_TURN_SECONDS = 0.05
FEWEST_ROUNDS, MOST_ROUNDS, ROUNDS_SECONDS = 5, 41, 20.0
# Long enough for the last contender's threads to stop spinning.
PAUSE_SECONDS = 0.02


@dataclass
class Result:
    failure: str = ""
    # What `prepare`, `load` and `memory` answered.
    facts: dict = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)

    def ratio_to(self, other: "Result") -> float:
        return statistics.median(a / b for a, b in zip(self.seconds, other.seconds, strict=True))


class Contest:
    """The workers of one workload. The first name is the baseline, with which the others must agree."""

    def __init__(self, names: list[str], rounds: int | None) -> None:
        self._names, self._rounds = names, rounds
        self._prepared: dict[tuple[str, str], Result] = {}
        self._workers: dict[str, Worker] = {}
        self._threads = 0

    def run(self, case: Case) -> dict[str, Result]:
        if not case.folder.exists():
            with closing(Worker("export", case.cache)) as exporter:
                exporter.ask("prepare", case=asdict(case))
        # A PyTorch worker goes on from the gradients to the step, which only adds to its memory.
        goes_on = [name for name in self._names if CONTENDERS[name].naming == "torch"]
        self.close(but=goes_on if case.threads == self._threads else [])
        self._threads = case.threads
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = dict(
                zip(self._names, pool.map(lambda n: self._start(n, case), self._names), strict=True)
            )
        baseline = results[self._names[0]]
        if baseline.failure:
            raise Failure(f"{CONTENDERS[self._names[0]].title}: {baseline.failure}")
        for name, result in results.items():
            if CONTENDERS[name].naming and not result.failure:
                result.failure = _disagreement(name, case, result, baseline)
        self._time({name: result for name, result in results.items() if not result.failure}, case)
        return results

    def close(self, but: list[str] = ()) -> None:
        for name in self._workers.keys() - but:
            self._workers.pop(name).close()

    def _start(self, name: str, case: Case) -> Result:
        if (name, case.job) not in self._prepared:
            self._prepared[name, case.job] = _prepare(name, case)
        prepared = self._prepared[name, case.job]
        if prepared.failure:
            return prepared
        if name not in self._workers:
            self._workers[name] = _worker(name, case)
        try:
            file = str(_gradients_file(name, case))
            loaded = self._workers[name].ask("load", case=asdict(case), gradients_file=file)
        except Failure as failure:
            return Result(str(failure))
        return Result(facts=prepared.facts | loaded)

    def _time(self, results: dict[str, Result], case: Case) -> None:
        clock = "cpu" if case.threads == 1 else "wall"
        calls = math.ceil(SHORTEST_TURN_SECONDS / results[self._names[0]].facts["seconds"])
        order, started = list(results), time.perf_counter()
        for done in range(self._rounds or MOST_ROUNDS):
            if not self._rounds and done >= FEWEST_ROUNDS and time.perf_counter() - started > ROUNDS_SECONDS:
                break
            for name in order:
                time.sleep(PAUSE_SECONDS if clock == "wall" else 0)
                seconds = self._workers[name].ask("time", calls=calls)[clock]
                results[name].seconds.append(seconds * CONTENDERS[name].passes)
            order.append(order.pop(0))
        for name, result in results.items():
            result.facts |= self._workers[name].ask("memory")


def _worker(name: str, case: Case) -> Worker:
    return Worker(CONTENDERS[name].module, case.cache, interpreter(CONTENDERS[name], case.cache))


def _prepare(name: str, case: Case) -> Result:
    if not CONTENDERS[name].prepares:
        return Result()
    try:
        with closing(_worker(name, case)) as worker:
            return Result(facts=worker.ask("prepare", case=asdict(case)))
    except Failure as failure:
        return Result(str(failure))


def _gradients_file(name: str, case: Case) -> Path:
    return Path(case.scratch, f"{name}-gradients.npz")


def _disagreement(name: str, case: Case, result: Result, baseline: Result) -> str:
    (first, second), (wanted_first, wanted_second) = result.facts["losses"], baseline.facts["losses"]
    if not math.isclose(first, wanted_first, rel_tol=LOSS_TOLERANCE):
        return f"its loss is {first:.6g}, not {wanted_first:.6g}"
    if case.job == "gradients":
        with np.load(_gradients_file(name, case)) as got:
            return compare_gradients(got, case.arrays(f"{CONTENDERS[name].naming}-gradients"))
    fall, wanted_fall = first - second, wanted_first - wanted_second
    if not math.isclose(fall, wanted_fall, rel_tol=UPDATE_TOLERANCE):
        return f"its first step lowers the loss by {fall:.3g}, not {wanted_fall:.3g}"
    return ""


def compare_gradients(got, wanted) -> str:
    """Return the first way in which the gradients differ from autograd's, or nothing."""
    if odd := sorted(set(got) ^ set(wanted)):
        return f"it trains other weights than PyTorch, such as {odd[0]}"
    noise = GRADIENT_NOISE * max(map(np.linalg.norm, wanted.values()))
    for name, want in wanted.items():
        gradient, norm = got[name], np.linalg.norm(want)
        if gradient.shape != want.shape:
            return f"its gradient of {name} has the shape {gradient.shape}, not {want.shape}"
        error = np.linalg.norm(gradient - want)
        if not error <= GRADIENT_TOLERANCE * norm + noise:
            return f"its gradient of {name} is off by {error:.2g}, where the norm is {norm:.2g}"
    return ""
