"""Times each mode on one core beside torch.func and jitted JAX, once their results agree. Prints a table."""

import argparse
import os
import statistics
import time
import warnings

import numpy as np
import peers
import torch
from networks import NETWORKS

from onnx_autodiff import Derivatives, differentiate
from onnx_autodiff.runtime.engine.ort import Session

TASKS = {
    "tangent of x": {"mode": "forward", "wrt": "x"},
    "tangent of weights": {"mode": "forward"},
    "jacobian": {"mode": "jacobian", "wrt": "x", "per_example": True},
    "hvp": {"mode": "hvp", "loss": "mse"},
    "hessian": {"mode": "hessian", "wrt": "x", "loss": "mse", "per_example": True},
    "per-example": {"loss": "mse", "per_example": True},
}


def ours(model, task, parameters, x, target, dp, dx):
    options = {"wrt": list(parameters)} | TASKS[task]
    function = Derivatives(differentiate(model, **options), threads=1)
    inputs = {"x": x} | ({"y_target": target} if "loss" in options else {})
    tangents = {"tangent of x": {"x": dx}, "tangent of weights": dp, "hvp": dp}.get(task)

    def run():
        found = function(inputs, tangents=tangents)
        matrices = [row["x"] for row in (found.jacobians | found.hessians).values()]
        return [*matrices, *found.tangents.values(), found.hvps or found.gradients][0]

    return run


def agrees(found, expected):
    pairs = (
        [(found[name], x) for name, x in expected.items()] if isinstance(found, dict) else [(found, expected)]
    )
    scale = max(np.abs(np.asarray(x)).max() for _, x in pairs)
    return all(a.shape == b.shape and np.allclose(a, np.asarray(b), 0, 1e-3 * scale) for a, b in pairs)


def seconds(runs, duration):
    """Return the median time of each. They take turns, so that a busy spell falls on all."""
    times = [[] for _ in runs]
    for _ in range(3):
        for run, found in zip(runs, times, strict=True):
            run()
            end = time.perf_counter() + duration / 3
            while (start := time.perf_counter()) < end:
                run()
                found.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def row(network, task, duration):
    random, parameters = np.random.default_rng(1), network.parameters()

    def normal(shape):
        return random.standard_normal(shape, np.float32)

    x = 1.5 * normal((network.few if task in ("jacobian", "hessian") else network.batch, *network.example))
    model = peers.exported(network, parameters, x)
    source = Session(model.SerializeToString(), threads=1)
    dp = {name: normal(value.shape) for name, value in parameters.items()}
    arrays = parameters, x, normal(source.run({"x": x})["y"].shape), dp, normal(x.shape)
    run = ours(model, task, *arrays)
    eager, jitted = (peers.ways(f, network, task, arrays) for f in (peers.TORCH, peers.JAX))
    # XLA miscompiles some of these, such as the block's `jacrev` in JAX 0.10.
    right = [peer for peer in jitted if agrees(run(), peer())]
    if not (right and all(agrees(run(), peer()) for peer in eager)):
        raise SystemExit(f"{network.title}, {task}: the results differ.")
    own, forward, *others = seconds([run, lambda: source.run({"x": x}), *eager, *right], duration)
    ratios = [own / min(others[: len(eager)]), own / min(others[len(eager) :])]
    passes = f"{own / forward:.1f}" if task.startswith("tangent") else ""
    print(
        f"| {network.title} | {task} | {1e3 * own:.2f} | {ratios[0]:.2f} | {ratios[1]:.2f} | {passes} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--seconds", type=float, default=1, help="how long to time each contender")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])  # JAX has no other limit on its threads.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Network | Task | ms | To torch.func | To JAX | Forward passes |\n|---|---|--:|--:|--:|--:|")
    for name in options.networks:
        for task in options.tasks:
            row(NETWORKS[name], task, options.seconds)


main()
