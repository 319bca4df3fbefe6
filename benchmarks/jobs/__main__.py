"""Times whole fine-tuning jobs, from start-up to the saved model, beside two PyTorch scripts for each.

Prints a Markdown table. Exits with 1 if a tuned model does worse on held-out data than PyTorch's.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import made_data
from sources import CHAT, ENCODER_AS_ONNX

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build/bench/jobs"
AUTODIFF = sys.executable, "-m", "onnx_autodiff"
LORA = "--lora", "rank=8,alpha=16"


@dataclass(frozen=True)
class Job:
    title: str
    kind: str
    model: str
    flags: tuple[str, ...] = ()


JOBS = {
    "messages": Job("MiniLM, all weights", "messages", ENCODER_AS_ONNX),
    "chats": Job("SmolLM2-135M, LoRA", "chats", "fp32", LORA),
    "chats-int8": Job("The same, `--precision int8`", "chats", "fp32", (*LORA, "--precision", "int8")),
    "chats-int4": Job("The same, on its int4 file", "chats", "int4", LORA),
    "pictures": Job("A head on ResNet-50", "pictures", "vision", ("--wrt", "classifier.*")),
}


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_mib: float
    held_out: float


def exported(model: str) -> str:
    if model.startswith("hf://"):
        return model
    if not (folder := CACHE / model).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        builder = "-m", "onnxruntime_genai.models.builder", "-m", CHAT, "-e", "cpu", "-p", model
        maker = (*builder, "--extra_options", "hf_token=false", "-o")
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            words = (HERE / "sources.py",) if model == "vision" else maker
            subprocess.run([sys.executable, *words, "made"], cwd=scratch, check=True, capture_output=True)
            Path(scratch, "made").rename(folder)
    return str(folder)


def cost(command: list, threads: int) -> tuple[float, float]:
    """Return a process's seconds (CPU time with one thread, wall time with more) and its peak MiB."""
    limits = {"OMP_NUM_THREADS": str(threads), "RAYON_NUM_THREADS": str(threads)}
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), env=os.environ | limits)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {process.args}")
    seconds = usage.ru_utime + usage.ru_stime if threads == 1 else time.perf_counter() - started
    return seconds, usage.ru_maxrss / 1024


def printed(command: list) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def ours(job: Job, data: made_data.Data, threads: int) -> Result:
    flags = "--epochs", data.epochs, "--batch-size", data.batch_size, "--threads", threads, "-q", *job.flags
    with tempfile.TemporaryDirectory() as tuned:
        train = [*AUTODIFF, "train", exported(job.model), "--data", data.train, "-o", tuned, *flags]
        spent = cost(train, threads)
        scores = json.loads(printed([*AUTODIFF, "evaluate", tuned, "--data", data.held_out, "--json", "-q"]))
    return Result(*spent, scores["loss"])


@functools.cache
def pytorch(kind: str, data: made_data.Data, threads: int, script: str) -> Result:
    command = [sys.executable, HERE / "in_pytorch.py", kind, "--batch-size", data.batch_size]
    with tempfile.TemporaryDirectory() as scratch:
        command += ["--weights", Path(scratch, "weights.pt")]
        spent = cost([*command, "--data", data.train, "--epochs", data.epochs, f"--{script}"], threads)
        return Result(*spent, float(printed([*command, "--data", data.held_out, "--evaluate"])))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS), help="default: all")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], help="default: 1 and 2")
    parser.add_argument("--scale", type=float, default=1, help="more or less training data")
    options, is_worse = parser.parse_args(arguments), False
    print("| Job | Threads | Seconds | To ordinary | To careful | Peak MiB | To ordinary | Held-out loss |")
    print(f"|---{'|--:' * 7}|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        made = functools.cache(lambda kind: made_data.KINDS[kind](Path(scratch), options.scale))
        for threads in options.threads:
            for job in map(JOBS.__getitem__, options.only):
                found = ours(job, data := made(job.kind), threads)
                ordinary, careful = (pytorch(job.kind, data, threads, x) for x in ("ordinary", "careful"))
                times = " | ".join(f"{found.seconds / x.seconds:.2f}" for x in (ordinary, careful))
                print(
                    f"| {job.title} | {threads} | {found.seconds:.0f} | {times} | {found.peak_mib:.0f} "
                    f"| {found.peak_mib / ordinary.peak_mib:.2f} "
                    f"| {found.held_out:.3f} ({ordinary.held_out:.3f}, {careful.held_out:.3f}) |",
                    flush=True,
                )
                is_worse |= found.held_out > 1.25 * max(ordinary.held_out, careful.held_out) + 0.05
    return int(is_worse)


if __name__ == "__main__":
    sys.exit(main())
