"""What the tests share: models from text, running them, and gradients by finite differences."""

import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from releases import IS_OLD

from onnx_autodiff import differentiate
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.pipeline import compile_source
from onnx_autodiff.runtime.engine.ort import onnxruntime

LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
# Older releases crash in it, on any float16 input that has a default. See docs/limits.md.
CRASHING = ["FuseFp16InitializerToFp32NodeTransformer"] if IS_OLD else []
DOMAINS = {"local": 1, "com.microsoft": 1, "ai.onnx.ml": 3, "ai.onnx.preview.training": 1}


def parse(text, opset=18, ir_version=10):
    imports = [f'"": {opset}', *(f'"{domain}": {v}' for domain, v in DOMAINS.items() if f"{domain}." in text)]
    return onnx.parser.parse_model(
        f"<ir_version: {ir_version}, opset_import: [{', '.join(imports)}]>\n{text}"
    )


def f32(*values):
    return np.array(values, np.float32)


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def names(values):
    return [value.name for value in values]


def nodes(model):
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(inner for attribute in node.attribute for inner in attribute.g.node)


def count(model, op_type):
    return sum(node.op_type == op_type for node in nodes(model))


def served_nodes(model):
    """The names of the forward nodes and tensors for which backward nodes were added."""
    return {node.name.split("/grad/")[0] for node in nodes(model) if "/grad/" in node.name}


def manifest(model):
    return json.loads(next(entry.value for entry in model.metadata_props if entry.key == "autodiff"))


def runner(model, optimize=True):
    """A function from feeds to outputs by name. It ignores feeds that the model does not take."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, disabled_optimizers=CRASHING)
    inputs, outputs = set(names(model.graph.input)), names(model.graph.output)

    def run(feeds):
        results = session.run(outputs, {name: value for name, value in feeds.items() if name in inputs})
        return dict(zip(outputs, results, strict=True))

    return run


def run(model, feeds, optimize=True):
    return runner(model, optimize)(feeds)


def compile_model(source, **keywords):
    """A training model that onnx's checker accepts. Warnings are for the tests that ask for them."""
    with warnings.catch_warnings(action="ignore"):
        model = differentiate(parse(source) if isinstance(source, str) else source, **keywords)
    onnx.checker.check_model(model, full_check=True)
    return model


def gradients(model, feeds, seeds):
    listed = manifest(model)
    results = run(model, feeds | {listed["seeds"][name]: seed for name, seed in seeds.items()})
    return {name: results[output] for name, output in listed["gradients"].items()}


def slope(evaluate, feeds, seeds, name, direction, step):
    """The derivative of the sum of `seed * output` along `direction`, by fourth-order differences."""
    total = 0.0
    for offset, weight in (-2, 1), (-1, -8), (1, 8), (2, -1):
        outputs = evaluate(
            feeds | {name: np.asarray(feeds[name] + offset * step * direction, feeds[name].dtype)}
        )
        total += weight * sum(np.sum(outputs[key] * seed, dtype=float) for key, seed in seeds.items())
    return total / (12 * step)


def assert_gradients_match(source, compiled, feeds, step=0.01, directions=3):
    """Compare a training model with its source: the outputs, and each gradient with finite differences."""
    evaluate, listed = runner(source), manifest(compiled)
    outputs = evaluate(feeds)
    seeds = {
        name: normal(*outputs[name].shape, seed=index + 100).astype(outputs[name].dtype)
        for index, name in enumerate(listed["seeds"])
    }
    seeded = feeds | {listed["seeds"][name]: seed for name, seed in seeds.items()}
    results = run(compiled, seeded)
    for name in seeds:
        np.testing.assert_allclose(results[name], outputs[name], rtol=1e-4, atol=1e-5, err_msg=name)
    assert listed["gradients"]
    rng = np.random.default_rng(0)
    for name, output in listed["gradients"].items():
        got = results[output]
        assert (got.shape, got.dtype) == (feeds[name].shape, feeds[name].dtype), name
        assert np.isfinite(got).all(), name
        for _ in range(directions):
            direction = rng.uniform(-1, 1, got.shape)
            want = slope(evaluate, feeds, seeds, name, direction, step)
            tolerance = 2e-3 * np.linalg.norm(got) + 1e-5 / step
            assert abs(np.sum(got * direction) - want) <= tolerance, (
                f"{name}: {np.sum(got * direction)} != {want}"
            )
    return seeded


def assert_tangents_match(forward, reverse, feeds):
    """Hold forward mode to reverse mode, by seed . (J t) = (J' seed) . t. `feeds` have the seeds."""
    ours, theirs, pulled = manifest(forward), manifest(reverse), run(reverse, feeds)
    found = {x: pulled[port] for x, port in theirs["gradients"].items()}
    tangents = {x: normal(*g.shape, seed=i).astype(g.dtype) for i, (x, g) in enumerate(found.items())}
    pushed = run(forward, feeds | {ours["tangents"][x]: t for x, t in tangents.items()})
    pairs = [(pushed[ours["output_tangents"][y]], feeds[port]) for y, port in theirs["seeds"].items()]
    assert all((t.shape, t.dtype) == (seed.shape, seed.dtype) for t, seed in pairs)
    got = sum(np.sum(t * seed, dtype=float) for t, seed in pairs)
    want = sum(np.sum(g * tangents[x], dtype=float) for x, g in found.items())
    assert abs(got - want) <= 1e-3 * sum(np.linalg.norm(g.astype(float)) for g in found.values()) + 1e-5


def compile_split(source, **keywords):
    """The forward and the backward model of `--backward`."""
    result = compile_source(
        load_model(parse(source) if isinstance(source, str) else source),
        Options.parse(split=True, **keywords),
    )
    forward, backward = map(to_proto, result.models)
    for model in forward, backward:
        onnx.checker.check_model(model, full_check=True)
    return forward, backward
