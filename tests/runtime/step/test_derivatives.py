import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_model, f32

from onnx_autodiff import AutodiffError, Derivatives

# The names that the compiler would choose are taken.
SOURCE = """g (float[N] x) => (float[N] y) <float[1] w = {3}> {
    x_grad = Mul(x, w)  x_tangent = Identity(x_grad)  y = Sin(x_tangent) }"""
X = f32(0.1, 0.2)


def function(**keywords):
    return Derivatives(compile_model(SOURCE, wrt=["x", "w"], **keywords))


def test_results_have_the_sources_names_and_inputs_may_be_lists_or_weights():
    found = function()({"x": [0.1, 0.2], "w": f32(2)}, seeds={"y": np.ones(2)})
    assert (list(found.outputs), found.jacobians) == (["y"], {})
    assert_allclose(found.gradients["x"], 2 * np.cos(2 * X), rtol=1e-6)


def test_a_tangent_that_is_left_out_is_zero():
    forward = function(mode="forward")
    for dtype in "f", "d", "f":
        assert_allclose(
            forward({"x": X.astype(dtype)}, tangents={"w": f32(1)}).tangents["y"], X * np.cos(3 * X), 1e-6
        )


@pytest.mark.parametrize(
    ("mode", "given", "message"),
    [
        ("reverse", {}, "needs seeds.*'y'"),
        ("reverse", {"tangents": {"x": X}}, "takes none"),
        ("forward", {}, "needs a direction"),
        ("forward", {"tangents": {"y": X}}, "It takes 'x', 'w'|It takes 'x' and 'w'"),
        ("forward", {"tangents": {"x": X[None]}}, r"has shape \[1, 2\]"),
        ("forward", {"tangents": X}, "maps names to arrays"),
    ],
)
def test_mistakes_are_named(mode, given, message):
    with pytest.raises(AutodiffError, match=message):
        function(mode=mode)({"x": X}, **given)


def test_a_step_is_for_trainer():
    with pytest.raises(AutodiffError, match="Use Trainer"):
        function(loss="mse", optimizer="sgd")
