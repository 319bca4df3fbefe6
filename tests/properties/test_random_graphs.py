"""Random graphs pass the check, and no flag changes their gradients. EXAMPLES=2000 makes the run long."""

import os
import random

import numpy as np
import pytest
from compositions import Composition
from convnets import flat_pictures, random_convnet
from support import compile_model, compile_split, gradients, manifest, normal, run
from weights import stored

from onnx_autodiff import check
from onnx_autodiff.compiler.options import STRATEGIES

SEEDS = range(int(os.environ.get("EXAMPLES", "16")))


def rewriting_flags(source, random):
    computed = [name for node in source.graph.node for name in node.output if name]
    recomputed = random.sample(computed, len(computed) // 2)
    return random.choice([{}, {"memory_budget": 1e-5}, {"memory_budget": 0.5}, {"recompute": recomputed}])


def assert_flags_keep_the_gradients(source, feeds, random, tolerance, **keywords):
    """Returns a training model that was compiled with some of them."""
    plain = compile_model(source, tune="gpu", **keywords)
    outputs = run(source, feeds)
    seeds = {y: normal(*outputs[y].shape).astype(outputs[y].dtype) for y in manifest(plain)["seeds"]}
    wanted = gradients(plain, feeds, seeds)
    train = compile_model(source, **keywords, **rewriting_flags(source, random))
    forward, backward = compile_split(
        source, stitch=random.choice(STRATEGIES[:2] + STRATEGIES[3:]), **keywords
    )
    largest = max(np.abs(x[np.isfinite(x)]).max(initial=1e-3) for x in wanted.values())
    for found in gradients(train, feeds, seeds), gradients(backward, feeds | run(forward, feeds), seeds):
        for name, want in wanted.items():
            assert found[name].shape == (stored(source) | feeds)[name].shape, name
            np.testing.assert_allclose(found[name], want, rtol=0, atol=tolerance * largest, err_msg=name)
    return train


@pytest.mark.parametrize("seed", SEEDS)
def test_compositions_of_the_sample_table(seed):
    drawn = Composition(seed)
    source, tolerance = drawn.finished(drawn.dynamic), 1e-2 if drawn.dtype == np.float16 else 1e-4
    train = assert_flags_keep_the_gradients(
        source, drawn.feeds, drawn.random, tolerance, wrt=drawn.wrt, allow_unused=True
    )
    report = check(train, drawn.feeds)
    verdicts = [result.verdict for result in report.tensors.values()]
    assert report.status != "failed", report.reason
    # At a kink, and where a gradient is zero, finite differences have nothing to say.
    assert report.status == "passed" or "kink" in report.reason or set(verdicts) == {"unchecked"}, (
        report.reason
    )


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_convolutional_networks_on_flat_pictures(seed):
    chance = random.Random(seed)
    source, weights = random_convnet(chance)
    wrt = chance.choice([["x"], weights, ["x", *weights]])
    assert_flags_keep_the_gradients(source, {"x": flat_pictures(chance)}, chance, 1e-3, wrt=wrt)
