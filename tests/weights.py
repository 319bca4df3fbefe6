"""Models with given weights, and the comparison of a fine-tuned export with its training model."""

import numpy as np
import onnx
from support import compile_model, manifest, normal, parse, run

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.adapt.export import export_model


def with_weights(text, opset=18, **weights):
    """A model whose weights are given as arrays, or as the shapes of random ones."""
    model = parse(text, opset)
    for seed, (name, given) in enumerate(weights.items()):
        values = normal(*given, seed=seed + 1) if isinstance(given, tuple) else np.asarray(given)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def stored(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def operators(model):
    return [node.op_type for node in model.graph.node]


def export(source, state, **keywords):
    tuned = to_proto(export_model(load_model(source), Options.parse(**keywords), state))
    onnx.checker.check_model(tuned, full_check=True)
    return tuned


def random_state(train):
    values = stored(train)
    return {
        name: (values[name] + 0.3 * normal(*values[name].shape, seed=seed)).astype(values[name].dtype)
        for seed, name in enumerate(manifest(train)["gradients"])
    }


def assert_export_matches(source, feeds, tolerance=1e-4, **keywords):
    """Under a random state, the tuned model computes what the training model does. Returns the tuned one."""
    train = compile_model(source, **keywords)
    state = random_state(train)
    tuned = export(source, state, **keywords)
    got, before = run(tuned, feeds), run(source, feeds)
    seeds = {seed: np.ones_like(got[name]) for name, seed in manifest(train)["seeds"].items()}
    wanted = run(train, feeds | seeds | state)
    for name, values in got.items():
        np.testing.assert_allclose(values, wanted[name], rtol=tolerance, atol=tolerance, err_msg=name)
    assert any(x.shape != before[name].shape or not np.allclose(x, before[name]) for name, x in got.items())
    assert (tuned.graph.input, list(got)) == (source.graph.input, list(before))
    assert (tuned.opset_import, tuned.ir_version) == (source.opset_import, source.ir_version)
    return tuned
