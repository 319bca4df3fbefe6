"""The check of an optimizer's arithmetic: right updates pass, and a change to any part of one fails."""

import json

import numpy as np
import onnx
import pytest
from support import compile_model, manifest, normal, parse

from onnx_autodiff.runtime.check.update.formulas import FORMULAS
from onnx_autodiff.training.optimizers.catalogue import OPTIMIZERS


def source(body, ports, kind="float", **weights):
    model = parse(f"g ({ports}) => ({kind}[N, 3] y) {{ {body} }}")
    arrays = {name: x.astype("e" if kind == "float16" else "f") for name, x in weights.items()}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    return model


LAYER = "m = MatMul(x, w)  y = Add(m, b)"
DENSE = source(LAYER, "float[N, 4] x", w=normal(4, 3), b=normal(3))
HALF = source(LAYER, "float16[N, 4] x", "float16", w=normal(4, 3), b=normal(3))
TABLE = source("y = Gather(w, ids)", "int64[N] ids", w=normal(5000, 3))
BRANCHED = source(
    """y = If(c) <then_branch = t () => (float[N, 3] p) { p = MatMul(x, w) },
        else_branch = e () => (float[N, 3] q) { q = MatMul(x, u) }>""",
    "float[N, 4] x, bool c",
    w=normal(4, 3),
    u=normal(4, 3, seed=1),
)
# Each with changes to what the manifest says, after which the model must contradict it.
STEPS = [
    (DENSE, "sgd,momentum=0.9,dampening=0.2,weight_decay=0.1", {}, {"dampening": 0.1, "maximize": True}),
    (DENSE, "sgd,momentum=0.9,nesterov,maximize", {"clip_norm": 1e3}, {"nesterov": False, "clip_norm": 2e3}),
    (DENSE, "adam,amsgrad,weight_decay=0.1", {"clip_norm": 0.01}, {"beta2": 0.99, "clip_norm": None}),
    (DENSE, "adamw,decay=matrices", {}, {"weight_decay": 0.0, "undecayed": [], "beta1": 0.89}),
    (
        DENSE,
        "adamw,eps=0.01",
        {"accumulate": 3, "clip_norm": 5},
        {"accumulate": 4, "eps": 0.02, "clip_norm": 6},
    ),
    (DENSE, "adamax", {"accumulate": 2, "loss": ["cross-entropy", "mse"]}, {"beta2": 0.99}),
    (DENSE, "sgd", {"accumulate": 2, "clip_norm": 1, "loss": ["mse", "l1,reduction=sum"]}, {"clip_norm": 2}),
    (DENSE, "adagrad,lr_decay=0.1,initial_accumulator_value=0.1", {}, {"lr_decay": 0.0}),
    (DENSE, "rmsprop,centered,momentum=0.5", {}, {"alpha": 0.98}),
    (DENSE, "adadelta", {}, {"rho": 0.8}),
    (DENSE, "lamb,weight_decay=0.1", {}, {"weight_decay": 0.0}),
    (TABLE, "adamw", {"clip_norm": 100}, {"clip_norm": 90}),
    (TABLE, "sgd", {"accumulate": 2}, {"maximize": True}),
    (HALF, "adamw", {}, {"weight_decay": 0.0}),
    (HALF, "sgd", {"accumulate": 3, "clip_norm": 1}, {"clip_norm": 2}),
    (DENSE, "adamw", {"lr_scale": "b=0.1"}, {"lr_scales": {}}),
    (TABLE, "adam", {"lr_scale": "w=3"}, {"lr_scales": {"w": 3.01}}),
    (BRANCHED, "adamw", {}, {"reached": {}}),
    (BRANCHED, "adam", {"accumulate": 3}, {"beta1": 0.8}),
]


def saying(model, **entries):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    next(x for x in copy.metadata_props if x.key == "autodiff").value = json.dumps(manifest(model) | entries)
    return copy


def test_every_optimizer_has_a_formula():
    assert set(FORMULAS) == set(OPTIMIZERS) == {optimizer.partition(",")[0] for _, optimizer, *_ in STEPS}


@pytest.mark.parametrize(("model", "optimizer", "keywords", "changes"), STEPS)
def test_the_update_must_be_the_one_that_the_manifest_describes(
    examined, model, optimizer, keywords, changes
):
    step = compile_model(model, optimizer=optimizer, **{"loss": "cross-entropy"} | keywords)
    report, update = examined(step), manifest(step)["update"]
    assert (report.status, report.not_compared) == ("passed", []), report.reason
    for key, value in changes.items():
        changed = {key: value} if key in update else {"settings": update["settings"] | {key: value}}
        report = examined(saying(step, update=update | changed))
        assert (report.status, "The next value of" in report.reason) == ("failed", True), key


def test_a_step_that_does_not_skip_an_overflow_fails(examined):
    step = compile_model(HALF, loss="mse", optimizer="sgd")
    [guard] = [node for node in step.graph.node if node.op_type == "If"]
    step.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "always"))
    guard.input[0] = "always"
    assert "after an overflow" in examined(step).reason


def test_an_update_that_the_manifest_does_not_describe_is_counted(examined):
    report = examined(saying(compile_model(DENSE, loss="mse", optimizer="adam"), update={}))
    assert (report.status, [x.kind for x in report.not_compared]) == ("passed", ["update"])
