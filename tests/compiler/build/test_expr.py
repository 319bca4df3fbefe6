import itertools

import numpy as np
from support import compile_model, normal, runner


def test_broadcasting_is_undone_at_any_run_time_sizes():
    text = "g (float[A, 2, B, C] x, float[D, 2, E, F] z) => (float[G, 2, H, I] y) { y = Add(x, z) }"
    run = runner(compile_model(text, wrt="z"))
    # For each dynamic axis, its size in the result and in z.
    for a, b, c in itertools.product([(3, 3), (3, 1), (1, 1), (0, 1), (0, 0)], repeat=3):
        whole, part = zip(a, (2, 2), b, c, strict=True)
        seed = normal(*whole)
        want = seed.sum(tuple(axis for axis in range(4) if part[axis] == 1), keepdims=True)
        got = run({"x": seed, "z": normal(*part), "y_grad": seed})["z_grad"]
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, atol=1e-5)
