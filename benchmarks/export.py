"""Writes a workload's files: its ONNX export, one batch, and the gradients that autograd gives."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import networks
import numpy as np
import onnx
import torch
from contenders.eager import loss_function
from huggingface_hub import hf_hub_download
from torch import nn
from workloads import OPSET, Arrays, Case, Workload


def prepare(case: Case) -> None:
    workload, folder = case.workload, Path(case.scratch, case.name)
    folder.mkdir()
    network, inputs = networks.build(workload), _inputs(workload)
    tensors = tuple(map(torch.from_numpy, inputs.values()))
    _calibrate(network, tensors)
    torch.save(dict(network.named_buffers()), folder / "buffers.pt")

    path = folder / case.model.name
    if workload.network == "minilm":
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    else:
        _export(network, inputs, path)
    if "lora" in workload.options:
        networks.add_adapters(network)
        path = folder / case.adapted_model.name
        _export(network, inputs, path)
        trained = {name: x.detach() for name, x in network.named_parameters() if x.requires_grad}
        np.savez(folder / "adapters.npz", **trained)

    output = network(*tensors)
    target = _target(workload, inputs, output.shape)
    loss_function(workload, target)(output).backward()
    np.savez(folder / "batch.npz", **inputs, target=target)
    gradients = {name: x.grad for name, x in network.named_parameters() if x.requires_grad}
    np.savez(folder / "torch-gradients.npz", **gradients)
    np.savez(folder / "onnx-gradients.npz", **_exported_gradients(network, path))
    case.folder.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(folder, case.folder)  # Last, so that a failure leaves nothing in the cache.


def _inputs(workload: Workload) -> Arrays:
    rng = np.random.default_rng(0)
    if workload.network not in ("minilm", "gpt2"):
        return {"x": rng.standard_normal(workload.shape, np.float32)}
    batch, length = workload.shape
    inputs = {"input_ids": rng.integers(1000, 9000, workload.shape)}
    lengths = rng.integers(length // 2, length + 1, (batch, 1))
    inputs["attention_mask"] = (np.arange(length) < lengths).astype(np.int64)
    if workload.network == "minilm":
        inputs["token_type_ids"] = np.zeros(workload.shape, np.int64)
    return inputs


def _target(workload: Workload, inputs: Arrays, shape: tuple[int, ...]) -> np.ndarray:
    rng = np.random.default_rng(1)
    if workload.loss == "mse":
        return rng.standard_normal(shape, np.float32)
    return inputs["input_ids"] if "shift" in workload.loss else rng.integers(0, shape[-1], shape[:-1])


@torch.no_grad()
def _calibrate(network: nn.Module, tensors: tuple[torch.Tensor, ...]) -> None:
    """Set BatchNorm's statistics to the batch's, without which a deep random network's signal dies."""
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    if not norms:
        return
    for norm in norms:
        norm.train().momentum = 1.0
    network(*tensors)
    for norm in norms:
        norm.train(network.training).momentum = 0.1


def _export(network: nn.Module, inputs: Arrays, path: Path) -> None:
    torch.onnx.export(
        network,
        tuple(map(torch.from_numpy, inputs.values())),
        path,
        input_names=list(inputs),
        output_names=["y"],
        dynamic_axes={name: {0: "batch"} for name in [*inputs, "y"]},
        opset_version=OPSET,
        training=torch.onnx.TrainingMode.TRAINING if network.training else torch.onnx.TrainingMode.EVAL,
        # Folding would merge each BatchNorm into its convolution.
        do_constant_folding=not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()),
        dynamo=False,
    )


def _exported_gradients(network: nn.Module, path: Path) -> Arrays:
    """Return autograd's gradients by initializer.

    Exports rename and rearrange weights, but keep their values.
    """
    values = _layouts(network, lambda weight: weight.detach().numpy())
    gradients = _layouts(network, lambda weight: weight.grad.numpy())
    by_value = {value.tobytes(): gradient for value, gradient in zip(values, gradients, strict=True)}
    found = {
        tensor.name: by_value[key]
        for tensor in onnx.load(path).graph.initializer
        if (key := onnx.numpy_helper.to_array(tensor).tobytes()) in by_value
    }
    expected = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    if sum(gradient.size for gradient in found.values()) != expected:
        raise ValueError(f"{path.name} does not hold exactly the weights that PyTorch trains")
    return {name: np.ascontiguousarray(gradient) for name, gradient in found.items()}


def _layouts(network: nn.Module, read) -> Iterator[np.ndarray]:
    """Yield each way in which an export may store the trained weights, applied to `read(weight)`."""
    for weight in network.parameters():
        if weight.requires_grad:
            yield from (read(weight).T, read(weight))
    for module in network.modules():
        for layer in module.all_weights if isinstance(module, nn.LSTM) else ():
            w, r, *biases = (_onnx_gate_order(read(weight)) for weight in layer)
            yield from (w[None], r[None], np.concatenate(biases)[None])


def _onnx_gate_order(stacked: np.ndarray) -> np.ndarray:
    entry, forget, cell, output = np.split(stacked, 4)
    return np.concatenate([entry, output, forget, cell])
