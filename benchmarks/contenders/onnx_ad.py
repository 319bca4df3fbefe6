"""onnx-ad's reverse model on onnxruntime. It differentiates only inputs, so the weights become inputs."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ad
import onnxruntime
from workloads import Case

from contenders import objective


def _path(case: Case) -> Path:
    return case.folder / "onnx-ad.onnx"


def prepare(case: Case) -> None:
    if case.job == "step":
        raise NotImplementedError("it has no optimizers")
    if _path(case).with_suffix(".npz").exists():
        return
    model, trained = objective.with_loss(case), case.trained()
    graph = model.graph
    weights = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer if x.name in trained}
    for tensor in [x for x in graph.initializer if x.name in weights]:
        graph.initializer.remove(tensor)
    objective.declare_inputs(graph, weights)
    onnx.save(onnx_ad.reverse(model, inputs=trained, layout="onnx"), _path(case))
    np.savez(_path(case).with_suffix(".npz"), **weights)


def load(case: Case):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_path(case), options, ["CPUExecutionProvider"])
    with np.load(_path(case).with_suffix(".npz")) as weights:
        feeds = objective.feeds(case) | dict(weights) | {"adj_loss": np.ones(1, np.float32)}
    trained = case.trained()
    outputs = ["loss", *(f"adj_{name}" for name in trained)]

    def gradients():
        loss, *adjoints = session.run(outputs, feeds)
        return loss, ((name, adjoint[..., 0]) for name, adjoint in zip(trained, adjoints, strict=True))

    return gradients
