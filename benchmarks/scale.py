"""How the command's time and peak memory grow with a model's bytes and nodes. Prints a Markdown table."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

WIDE, NARROW = 4096, 4
STEP = ["--loss", "mse", "--optimizer", "adamw"]


def chain(path: Path, operators: list[str], width: int, data: Path | None = None) -> None:
    """Save a model of operators in a row. Each MatMul has its own identity matrix, in `data` if given."""
    graph = onnx.GraphProto(name="chain")
    for index, operator in enumerate(operators):
        weights = [f"w{index}"] if operator == "MatMul" else []
        graph.node.add(op_type=operator, input=[f"h{index}", *weights], output=[f"h{index + 1}"])
        graph.initializer.extend(identity(name, width, data) for name in weights)
    for ports, name in (graph.input, "h0"), (graph.output, f"h{len(operators)}"):
        ports.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width]))
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), path)


def identity(name: str, width: int, data: Path | None) -> TensorProto:
    matrix = np.eye(width, dtype=np.float32)
    if data is None:
        return onnx.numpy_helper.from_array(matrix, name)
    tensor = TensorProto(name=name, dims=matrix.shape, data_type=TensorProto.FLOAT, data_location="EXTERNAL")
    with data.open("ab") as file:
        for key, value in ("location", data.name), ("offset", file.tell()), ("length", matrix.nbytes):
            tensor.external_data.add(key=key, value=str(value))
        file.write(matrix)
    return tensor


def measure(title: str, model: Path, flags: list[str]) -> Path:
    """Compile in a process of its own, and print a row."""
    out = model.with_name("train.onnx")
    start = time.perf_counter()
    command = [sys.executable, "-m", "onnx_autodiff", model, "-o", out, "--no-check", "--quiet", *flags]
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{title}: the command ended with status {process.returncode}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds, busy = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"| {title} | {seconds:.1f} | {busy:.1f} | {peak / 1e6:,.0f} |", flush=True)
    return out


def many_nodes(folder: Path, counts: list[int]) -> None:
    model = folder / "deep.onnx"
    for count in counts:
        chain(model, ["Tanh"] * count, NARROW)
        measure(f"{count:,} nodes", model, [])
    for count in counts:
        chain(model, (["MatMul"] + ["Tanh"] * 9) * (count // 10), NARROW)
        measure(f"{count:,} nodes, {count // 10:,} weights, AdamW", model, STEP)


def many_bytes(folder: Path, gigabytes: float) -> None:
    model, data = folder / "wide.onnx", folder / "wide.data"
    chain(model, ["MatMul"] * max(1, round(gigabytes * 1e9 / (4 * WIDE**2))), WIDE, data)
    out = measure(f"{data.stat().st_size / 1e9:.1f} GB of external weights", model, [])
    onnxruntime.set_default_logger_severity(3)  # It warns about each overridable weight.
    session = onnxruntime.InferenceSession(out)
    ones = np.ones((1, WIDE), np.float32)
    required = {port.name: ones for port in session.get_inputs()}
    # Through identities, ones as the input and the seed give ones as the output and every gradient.
    if not all((result == 1).all() for result in session.run(None, required)):
        raise SystemExit("onnxruntime gives wrong results for the large model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="*", default=[1_000, 10_000, 100_000])
    parser.add_argument("--gigabytes", type=float, default=3, help="needs twice that on disk and in memory")
    arguments = parser.parse_args()
    print("| Model | Seconds | CPU seconds | Peak MB |\n|---|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        many_nodes(Path(folder), arguments.nodes)
        # Last, because a child's peak starts at its parent's, which running the result raises.
        many_bytes(Path(folder), arguments.gigabytes)


if __name__ == "__main__":
    main()
