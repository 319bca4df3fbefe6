import numpy as np
from numpy.testing import assert_allclose
from support import compile_model, count, f32, run

from onnx_autodiff import Derivatives

SOURCE = "g ({0}[N, 200] x) => ({0}[N, 200] y) {{ y = Softplus(x) }}"
X = np.resize(f32(0, -0.0, 1e-8, -1, 1, -20, 20, -60, 90, -200, np.inf, -np.inf), (1, 200))


def test_it_is_written_out_to_the_last_digits_and_compiles_again_without_a_kink():
    model = compile_model(SOURCE.format("float"), mode="forward")
    assert not count(model, "Softplus")
    assert_allclose(run(model, {"x": X, "x_tangent": X})["y"], np.logaddexp(0, X.astype(float)), 1e-6, 1e-38)
    again = Derivatives(compile_model(model, wrt="x", of="y"))
    found = again({"x": X.clip(-80, 80), "x_tangent": X}, seeds={"y": np.ones_like(X)})
    assert_allclose(found.gradients["x"], 1 / (1 + np.exp(-X.clip(-80, 80))), 1e-6)


def test_it_stays_in_float16_and_for_a_gpu():
    assert count(compile_model(SOURCE.format("float16")), "Softplus") == 1
    assert count(compile_model(SOURCE.format("float"), tune="gpu"), "Softplus") == 1
