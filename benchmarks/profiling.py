"""Where onnxruntime spends its time in one of our models."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
from contenders import ours
from report import on_threads, table
from workloads import JOBS, Case

RUNS = 3
TOP_OPERATORS, TOP_NODES = 20, 25


def profile(case: Case) -> str:
    events = _kernel_events(case)
    by_operator, by_node, counts = Counter(), Counter(), Counter()
    for event in events:
        details, milliseconds = event["args"], event["dur"] / 1000 / RUNS
        shapes = " ".join(str(dims) for entry in details["input_type_shape"] for dims in entry.values())
        by_operator[details["op_name"]] += milliseconds
        by_node[event["name"].removesuffix("_kernel_time"), details["op_name"], shapes] += milliseconds
        counts[details["op_name"]] += 1
    total = by_operator.total()
    title = f"{case.workload.title}, {JOBS[case.job].lower()}, {on_threads(case.threads)}"
    operators = table(
        f"{title}: {total:.1f} ms in {len(events) // RUNS} kernels",
        ["Operator", "Runs", "ms", "Share"],
        (
            [operator, str(counts[operator] // RUNS), f"{spent:.2f}", f"{spent / total:.1%}"]
            for operator, spent in by_operator.most_common(TOP_OPERATORS)
        ),
    )
    nodes = table(
        f"{title}: slowest nodes",
        ["Node", "Operator", "Input shapes", "ms"],
        ([*node, f"{spent:.2f}"] for node, spent in by_node.most_common(TOP_NODES)),
    )
    return f"{operators}\n\n{nodes}"


def _kernel_events(case: Case) -> list[dict]:
    """Return the profiler's record of each kernel in the runs after the first. Its clock is wall time."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = case.threads
    options.enable_mem_pattern = False
    options.enable_profiling = True
    options.profile_file_prefix = str(Path(case.scratch, "profile"))
    session = onnxruntime.InferenceSession(ours.compiled_path(case), options, ["CPUExecutionProvider"])
    feeds, manifest = ours.feeds_and_manifest(case)
    for port in session.get_inputs():
        if port.name in manifest.state:
            element = port.type.removeprefix("tensor(").removesuffix(")")
            feeds[port.name] = np.full(port.shape, 0, "float32" if element == "float" else element)
    for _ in range(1 + RUNS):
        session.run(None, feeds)
    events = json.loads(Path(session.end_profiling()).read_text())
    warm = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    return [event for event in events if event["name"].endswith("_kernel_time") and event["ts"] >= warm]
