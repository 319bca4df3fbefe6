import numpy as np
import pytest
from sampling import STRETCH, in_float16, table
from support import (
    assert_gradients_match,
    assert_tangents_match,
    compile_model,
    compile_split,
    gradients,
    manifest,
    normal,
    run,
)

from onnx_autodiff import AutodiffError
from onnx_autodiff.passes.modes import jacobians

ROWS = [pytest.param(row, id=f"{family}: {row}") for family, rows in table().items() for row in rows]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("sample", ROWS)
def test_gradients_tangents_and_second_derivatives(sample, dynamic):
    source = sample.model(dynamic)
    first = compile_model(source, wrt=sample.wrt, **sample.options)
    feeds = assert_gradients_match(source, first, sample.values, sample.step)

    listed = manifest(first)
    forward = compile_model(source, wrt=sample.wrt, mode="forward", **sample.options)
    assert_tangents_match(forward, first, feeds)

    wrt, of = [*sample.wrt, *listed["seeds"].values()], list(listed["gradients"].values())
    second = compile_model(first, wrt=wrt, of=of, allow_unused=True)
    assert_gradients_match(first, second, feeds, sample.step, directions=1)


def assert_close(found, want, tolerance):
    scale = max(np.abs(x).max(initial=0) for x in want.values())
    for name, x in want.items():
        np.testing.assert_allclose(found[name], x, rtol=0, atol=tolerance * scale, err_msg=name)


@pytest.mark.parametrize("sample", ROWS)
def test_float16_and_recomputation_give_the_same_gradients(sample):
    source = sample.model(dynamic=False)
    plain = compile_model(source, wrt=sample.wrt, **sample.options)
    outputs = run(source, sample.values)
    seeds = {y: normal(*outputs[y].shape).astype(outputs[y].dtype) for y in manifest(plain)["seeds"]}

    # What a backward model recomputes need not agree with the saved outputs to the last bit.
    forward, backward = compile_split(source, wrt=sample.wrt, stitch="recompute-minimal", **sample.options)
    saved = run(forward, sample.values)
    saved |= {y: np.asarray(saved[y] * (1 + 2**-22), saved[y].dtype) for y in seeds}
    want = gradients(plain, sample.values, seeds)
    assert_close(gradients(backward, sample.values | saved, seeds), want, 1e-4)

    model, feeds = in_float16(sample)
    outputs = run(model, feeds)
    seeds = {y: seed.astype(np.float16) for y, seed in seeds.items()}
    rounded = {x: np.asarray(feeds[f"{x}_fed"] * STRETCH, sample.values[x].dtype) for x in sample.wrt}
    want = gradients(plain, sample.values | rounded, {y: x.astype(saved[y].dtype) for y, x in seeds.items()})
    half = compile_model(model, wrt=list(feeds), **sample.options)
    found = gradients(half, feeds, {y: seed.astype(outputs[y].dtype) for y, seed in seeds.items()})
    assert_close({name: found[f"{name}_fed"] for name in want}, want, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("is_forward", [False, True], ids=["reverse", "forward"])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("sample", ROWS)
def test_jacobians_hold_the_gradients(sample, dynamic, is_forward, monkeypatch):
    monkeypatch.setattr(jacobians, "_prefers_forward", lambda *_: is_forward)
    source = sample.model(dynamic)
    try:
        model = compile_model(source, wrt=sample.wrt, mode="jacobian", **sample.options)
    except AutodiffError as error:
        assert "known rank" in str(error)  # noqa: PT017
        return
    found, rows = run(model, sample.values), manifest(model)["jacobians"]
    seeds = {y: normal(*found[y].shape).astype(found[y].dtype) for y in rows}
    want = gradients(compile_model(source, wrt=sample.wrt, **sample.options), sample.values, seeds)
    products = {x: sum(np.tensordot(u, found[rows[y][x]], u.ndim) for y, u in seeds.items()) for x in want}
    assert_close(products, want, 2e-3)
