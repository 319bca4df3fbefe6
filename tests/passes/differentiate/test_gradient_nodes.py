import numpy as np
import pytest
from support import compile_model, count, f32, gradients, run

from onnx_autodiff import AutodiffError

GRADIENT = "ai.onnx.preview.training.Gradient"
CUBES = "square = Mul(x, x)  cube = Mul(square, x)  y = ReduceSum<keepdims=0>(cube)"


def test_it_becomes_runnable_and_differentiable():
    text = f'g (float[2] x) => (float[2] slope) {{ slope = {GRADIENT}<xs=["x"], y="y">(x)  {CUBES} }}'
    model = compile_model(text)
    assert count(model, "Gradient") == 0
    feeds = {"x": f32(1, 2), "slope_grad": f32(1, 1)}
    np.testing.assert_allclose(run(model, feeds)["slope"], [3, 12])
    np.testing.assert_allclose(run(model, feeds)["x_grad"], [6, 12])


def test_it_is_evaluated_at_its_inputs():
    text = f"""g (float[2] x, float[2] at) => (float y, float[2] slope)
        {{ {CUBES}  slope = {GRADIENT}<xs=["x"], y="y">(at) }}"""
    model = compile_model(text, of="slope", wrt="at")
    feeds = {"x": f32(1, 2), "at": f32(3, 4)}
    np.testing.assert_allclose(run(model, feeds | {"slope_grad": f32(0, 0)})["slope"], [27, 48])
    np.testing.assert_allclose(gradients(model, feeds, {"slope": f32(1, 1)})["at"], [18, 24])


def test_one_may_differentiate_another_whatever_their_order():
    text = f"""g (float[2] x) => (float[2] bend) {{
        bend = {GRADIENT}<xs=["x"], y="total">(x)  {CUBES}
        slope = {GRADIENT}<xs=["x"], y="y">(x)  total = ReduceSum<keepdims=0>(slope) }}"""
    results = run(compile_model(text), {"x": f32(1, 2), "bend_grad": f32(1, 1)})
    np.testing.assert_allclose([results["bend"], results["x_grad"]], [[6, 12], [6, 6]])


def test_an_unknown_name_is_refused():
    with pytest.raises(AutodiffError, match="'nowhere' in y"):
        compile_model(f'g (float[2] x) => (float[2] s) {{ s = {GRADIENT}<xs=["x"], y="nowhere">(x) }}')
