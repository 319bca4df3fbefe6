"""Data parallelism beside independent runs, and a projection to more ranks. Prints Markdown tables.

    mpiexec -n 2 python benchmarks/ranks.py

Each rank has one thread. In turns, all take the steps that `autodiff train` takes under mpiexec, and all take
steps of their own on batches of the same size.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from report import table

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.forward.batch_layout import BatchLayout
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.runtime.data.matching import match_data
from onnx_autodiff.runtime.data.readers import Arrays, read_arrays
from onnx_autodiff.runtime.engine.providers import Provider
from onnx_autodiff.runtime.ranks.base import Ranks
from onnx_autodiff.runtime.ranks.launcher import join_job
from onnx_autodiff.runtime.step.plan import Plan
from onnx_autodiff.runtime.train.launch import Launcher

VARIANTS = {"LoRA rank 8": {"lora": "rank=8,alpha=16"}, "All weights": {}}
SHARD, TOKENS, STEPS_A_TURN = 8, 64, 3
PROJECTED_RANKS = 4, 16, 64
# Bytes a second, and the seconds that one small message takes.
NETWORKS = {"10 Gbit/s": (1.25e9, 50e-6), "1 Gbit/s": (0.125e9, 200e-6)}
EXCHANGES_A_STEP = 3  # Whether to stop, whether any rank has failed, and the gradients.


@dataclass(frozen=True)
class Measured:
    alone: float
    shared: float
    efficiency: float
    nbytes: int
    reduction: float

    def projected(self, ranks: int, bandwidth: float, latency: float) -> float:
        """Return the projected throughput, with an all-reduce over a network on top of the measured step."""
        transfer = 2 * (ranks - 1) / ranks * self.nbytes / bandwidth
        messages = (EXCHANGES_A_STEP + 1) * math.log2(ranks) * latency
        return min(1, self.efficiency) * self.shared / (self.shared + transfer + messages)


def minilm(examples: int) -> tuple[Path, Arrays, str]:
    from huggingface_hub import hf_hub_download

    rng = np.random.default_rng(0)
    tokens = rng.integers(1000, 30000, (examples, TOKENS))
    arrays = {"input_ids": tokens, "attention_mask": tokens > 0, "token_type_ids": 0 * tokens}
    arrays["labels"] = rng.standard_normal((examples, 384), np.float32)
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), arrays, "cosine,pool=mean"


def prepare(model: Path, arrays: Arrays, shaping: dict, ranks: Ranks) -> tuple[Callable[[int], float], int]:
    """Return a function that takes a step, and how many bytes it sends."""
    options = Options.parse(**shaping, optimizer="adamw", replicated=ranks.size > 1)
    compiled = compile_source(load_model(model), options)
    nbytes = sum(compiled.model.graph.initializers[x.name].const_value.nbytes for x in compiled.choice.wrt)
    data = match_data(str(model), arrays, compiled, BatchLayout())
    plan = Plan(data.examples, SHARD * ranks.size, epochs=1000, full_batches=True, peak_rate=1e-5)
    return Launcher(1, Provider(), ranks).stepper(compiled, data, plan, print).take, nbytes


def seconds(work: Callable[[int], object], ranks: Ranks) -> np.ndarray:
    """Return how long one call takes on each rank, when all start together."""
    times = np.zeros(ranks.size)
    ranks.barrier()
    start = time.perf_counter()
    for step in range(STEPS_A_TURN):
        work(step)
    times[ranks.rank] = (time.perf_counter() - start) / STEPS_A_TURN
    ranks.all_sum(times)
    return times


def measure(model: Path, arrays: Arrays, shaping: dict, ranks: Ranks, rounds: int) -> Measured:
    (alone, _), (shared, nbytes) = (prepare(model, arrays, shaping, x) for x in (Ranks(), ranks))
    buffer = np.zeros(nbytes // 4, np.float32)
    works = alone, shared, lambda _: ranks.all_sum(buffer)
    _warm_up, *turns = ([seconds(work, ranks) for work in works] for _ in range(1 + rounds))
    # The harmonic mean, because independent runs add their throughputs.
    times = [(statistics.harmonic_mean(a), b.max(), c.max()) for a, b, c in turns]
    own, together, reduction = np.median(times, axis=0)
    return Measured(own, together, statistics.median(a / b for a, b, _ in times), nbytes, reduction)


def render(results: dict[str, Measured], size: int) -> str:
    header = ["Trained", "Independent step", "Shared step", "Throughput", "Averaged", "Their sum alone"]
    measured = (
        [name, ms(x.alone), ms(x.shared), f"{x.efficiency:.0%}", f"{x.nbytes / 1e6:.1f} MB", ms(x.reduction)]
        for name, x in results.items()
    )
    projected = (
        [f"{name}, {network}", *(f"{x.projected(ranks, *link):.0%}" for ranks in PROJECTED_RANKS)]
        for name, x in results.items()
        for network, link in NETWORKS.items()
    )
    columns = ["Trained, network", *(f"{ranks} ranks" for ranks in PROJECTED_RANKS)]
    return "\n\n".join(
        [
            table(f"Measured: {size} ranks beside {size} independent runs", header, measured),
            table("Projection, not measured: throughput beside as many independent runs", columns, projected),
        ]
    )


def ms(seconds: float) -> str:
    return f"{1000 * seconds:.{0 if seconds > 0.01 else 1}f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--own", nargs=3, metavar=("MODEL", "DATA", "LOSS"), help="default: MiniLM, 8 x 64")
    parser.add_argument("--rounds", type=int, default=15)
    options, ranks = parser.parse_args(), join_job()
    if ranks.size == 1:
        parser.error("start it with mpiexec, and two ranks or more")
    if options.own:
        model, arrays, loss = Path(options.own[0]), read_arrays(options.own[1]), options.own[2]
    else:
        model, arrays, loss = minilm(STEPS_A_TURN * SHARD * ranks.size)
    results = {
        name: measure(model, arrays, shaping | {"loss": loss}, ranks, options.rounds)
        for name, shaping in VARIANTS.items()
    }
    if ranks.is_first:
        print(render(results, ranks.size))
    ranks.finish()


if __name__ == "__main__":
    main()
