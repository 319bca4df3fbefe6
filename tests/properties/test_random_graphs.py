"""Random graphs over all the rules pass the check. EXAMPLES=2000 makes the run long."""

import os

import pytest
from compositions import Composition
from support import compile_model, manifest, run

from onnx_autodiff import check


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "20"))))
def test_gradients_match_finite_differences(seed):
    drawn = Composition(seed)
    budget = drawn.random.choice([None, None, 1e-5])
    train = compile_model(
        drawn.finished(drawn.dynamic), wrt=drawn.wrt, allow_unused=True, memory_budget=budget
    )
    listed = manifest(train)
    results = run(train, drawn.feeds | {seed: drawn.results[name] for name, seed in listed["seeds"].items()})
    for name, gradient in listed["gradients"].items():
        assert results[gradient].shape == drawn.feeds[name].shape, name
    report = check(train, drawn.feeds)
    assert report.status == "passed" or "has a kink" in report.reason, report.reason
