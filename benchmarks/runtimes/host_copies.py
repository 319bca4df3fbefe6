"""Counts the tensors that one AdamW step copies between a provider's device and the host. Prints a table."""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

from models import find_models
from trials import gradients, step

from onnx_autodiff.runtime.engine import ort
from onnx_autodiff.runtime.engine.providers import find_provider

COLUMNS = [(way, is_float) for way in ("MemcpyToHost", "MemcpyFromHost") for is_float in (True, False)]


def count_copies(trial, provider):
    """Return how often each of `COLUMNS` ran, by onnxruntime's profile. Feeds and outputs are not counted."""
    options = ort._options(1, optimize=True, arena=True, prepack=True)
    options.enable_profiling, options.profile_file_prefix = True, str(trial.folder / "profile")
    session = ort._start(trial.files[0], options, provider)
    session.run(None, trial.feeds[0])
    events = json.loads(Path(session.end_profiling()).read_text())
    kernels = [event["args"] for event in events if event["name"].endswith("kernel_time")]
    copies = [x for x in kernels if x["op_name"].startswith("Memcpy")]
    return Counter((x["op_name"], "float" in json.dumps(x["input_type_shape"])) for x in copies)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="ONNX files, or folders that hold some")
    parser.add_argument("--provider", default="webgpu")
    parser.add_argument("--tune", default="gpu", choices=["cpu", "gpu"])
    options = parser.parse_args()
    provider, flags = find_provider(options.provider), ["--tune", options.tune]
    print("| Model | Floats to the host | Others | Floats to the device | Others |\n|---|--:|--:|--:|--:|")
    for tested in find_models(options.models, None):
        with tempfile.TemporaryDirectory() as scratch:
            gradients(tested, Path(scratch, "gradients"), flags)
            counts = count_copies(step(tested, Path(scratch, "step"), flags), provider)
        print(f"| {tested.name} | {' | '.join(str(counts[column]) for column in COLUMNS)} |", flush=True)


if __name__ == "__main__":
    main()
