"""onnx-autodiff. The process that runs the model neither compiles it nor imports PyTorch."""

import json
import time
from pathlib import Path

from workloads import LEARNING_RATE, Arrays, Case

import onnx_autodiff
from onnx_autodiff.compiler.manifest import KEY, Manifest
from onnx_autodiff.runtime.engine.ort import Session


def compiled_path(case: Case, budget: float | None = None) -> Path:
    return Path(case.scratch, f"{case.name}-{case.job}-{budget}.onnx")


def prepare(case: Case, budget: float | None = None) -> dict[str, float]:
    import onnx

    differentiate = onnx_autodiff.differentiate  # Its imports are no part of the time.
    started = time.process_time()
    model = differentiate(
        case.model,
        loss=case.workload.loss,
        optimizer=f"adamw,lr={LEARNING_RATE}" if case.job == "step" else None,
        memory_budget=budget,
        **case.workload.options,
    )
    seconds = time.process_time() - started
    if "lora" in case.workload.options:
        initializers = {_torch_name(tensor.name): tensor for tensor in model.graph.initializer}
        for name, value in case.arrays("adapters").items():
            tensor = initializers[name]
            tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))
    path = compiled_path(case, budget)
    onnx.save(model, path)
    path.with_suffix(".json").write_text(
        json.dumps({x.key: x.value for x in model.metadata_props if x.key == KEY})
    )
    return {"compile_seconds": seconds, "nodes": len(model.graph.node)}


def feeds_and_manifest(case: Case, budget: float | None = None) -> tuple[Arrays, Manifest]:
    metadata = json.loads(compiled_path(case, budget).with_suffix(".json").read_text())
    manifest, (inputs, target) = Manifest.from_metadata(metadata), case.batch()
    return inputs | dict.fromkeys(manifest.targets.values(), target), manifest


def load(case: Case, budget: float | None = None):
    path, (feeds, manifest) = compiled_path(case, budget), feeds_and_manifest(case, budget)
    if case.job == "step":
        trainer = onnx_autodiff.Trainer(path, threads=case.threads)
        return lambda: (trainer.step(feeds)[manifest.loss], {})
    session = Session(path, threads=case.threads)

    def gradients():
        results = session.run(feeds)
        pairs = ((_torch_name(name), results[output]) for name, output in manifest.gradients.items())
        return results[manifest.loss], pairs

    return gradients


def _torch_name(name: str) -> str:
    """Return PyTorch's name for a weight.

    An adapter is named after its weight here, and after its layer in PyTorch.
    """
    return name.replace(".weight.lora_", ".lora_")
