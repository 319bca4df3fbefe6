import numpy as np
import pytest
from support import compile_model, f32, gradients, normal


def cofactors(x, size):
    model = compile_model(f"g (float[{size}, {size}] x) => (float y) {{ y = Det(x) }}")
    return gradients(model, {"x": x}, {})["x"]


@pytest.mark.parametrize("size", [2, "N"])
def test_a_singular_matrix_gets_its_adjugate(size):
    np.testing.assert_allclose(cofactors(f32([1, 2], [3, 6]), size), [[6, -3], [-2, 1]], atol=1e-6)
    np.testing.assert_array_equal(cofactors(f32([0, 0], [0, 0]), size), np.zeros((2, 2)))


def test_a_large_matrix_goes_row_by_row():
    x = np.eye(12, dtype=np.float32) + normal(12, 12) / 10
    np.testing.assert_allclose(cofactors(x, 12), np.linalg.det(x) * np.linalg.inv(x).T, atol=1e-5)
