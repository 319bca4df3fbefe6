"""onnxruntime-training's on-device API: generated artifacts, a Module and its fused AdamW."""

import sys
from pathlib import Path
from types import ModuleType

from workloads import LEARNING_RATE, Case

from contenders import objective

# The package imports PyTorch for optimizers that this API never uses, which would count against its memory.
sys.modules["onnxruntime.training.optim"] = ModuleType("optim")

from onnxruntime import SessionOptions  # noqa: E402
from onnxruntime.training import api, artifacts, onnxblock  # noqa: E402


def _folder(case: Case) -> Path:
    return case.folder / "ort-training"


def prepare(case: Case) -> None:
    if (_folder(case) / "optimizer_model.onnx").exists():  # The last of the artifacts.
        return
    _folder(case).mkdir(exist_ok=True)
    model = objective.with_loss(case)
    for node in model.graph.node:
        if node.op_type == "LayerNormalization":  # Its gradient reads the optional outputs.
            node.output.extend(f"{node.output[0]}.{name}" for name in ("mean", "inverse_deviation"))
    # Its BatchNormalization writes to the running statistics, so they must be parameters.
    statistics = [
        x for node in model.graph.node if node.op_type == "BatchNormalization" for x in node.input[3:]
    ]
    artifacts.generate_artifacts(
        model,
        requires_grad=case.trained(),
        frozen_params=statistics,
        optimizer=onnxblock.optim.AdamW(eps=1e-8, weight_decay=0.01),  # PyTorch's defaults.
        artifact_directory=_folder(case),
    )


def load(case: Case):
    folder, options = _folder(case), SessionOptions()
    options.intra_op_num_threads = case.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, session_options=options)
    feeds = objective.feeds(case)
    inputs, trained = [feeds[name] for name in module.input_names()], case.trained()

    def gradients():
        module.lazy_reset_grad()
        return module(*inputs), ((name, state.parameters[name].grad) for name in trained)

    if case.job == "gradients":
        return gradients
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(LEARNING_RATE)

    def step():
        loss, _ = gradients()
        optimizer.step()
        return loss, ()

    return step
