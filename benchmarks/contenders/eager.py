"""PyTorch eager, with its fused AdamW."""

import networks
import numpy as np
import torch
from torch.nn import functional
from workloads import IGNORED_LABEL, LEARNING_RATE, Case, Workload


def loss_function(workload: Workload, target: np.ndarray):
    if workload.loss == "mse":
        wanted = torch.from_numpy(target)
        return lambda output: functional.mse_loss(output, wanted)
    labels = torch.from_numpy(workload.flat_labels(target))
    return lambda output: functional.cross_entropy(output.flatten(0, -2), labels, ignore_index=IGNORED_LABEL)


_loaded = {}


def load(case: Case, transform=lambda function: function):
    """Return a function that does the job once.

    One process does both jobs, since importing and compiling take long. The step must come last.
    """
    if not _loaded:
        torch.set_num_threads(case.threads)
        network = _network(case)
        inputs, target = case.batch()
        tensors, loss_of = list(map(torch.from_numpy, inputs.values())), loss_function(case.workload, target)
        _loaded.update(network=network, forward=transform(lambda: loss_of(network(*tensors))))
    network, forward = _loaded["network"], _loaded["forward"]
    trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}

    def gradients():
        for weight in trained.values():
            weight.grad = None
        loss = forward()
        loss.backward()
        return loss.detach(), {name: weight.grad for name, weight in trained.items()}

    if case.job == "gradients":
        return gradients
    optimizer = torch.optim.AdamW(trained.values(), lr=LEARNING_RATE, fused=True)

    def step():
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.detach(), {}

    return step


def _network(case: Case) -> torch.nn.Module:
    network = networks.build(case.workload)
    network.load_state_dict(torch.load(case.folder / "buffers.pt"), strict=False)
    if "lora" in case.workload.options:
        networks.add_adapters(network)
    return network
