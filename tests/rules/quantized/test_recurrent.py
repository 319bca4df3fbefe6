"""DynamicQuantizeLSTM has the gradient of the float LSTM that its kernel approximates."""

import numpy as np
import pytest
from sampling import Fixed, Sample, positive
from support import compile_model, count, gradients, normal, run

GIVEN = {"x": (4, 2, 3), "b": (2, 16), "h": (2, 2, 2), "c": (2, 2, 2), "p": (2, 6), "n": np.int32([4, 2])}
LAYOUT = '<hidden_size=2, direction="bidirectional">'


@pytest.mark.parametrize(
    ("dtype", "parameters", "dynamic"),
    [(np.uint8, (2,), True), (np.int8, (2, 8), False)],
    ids=["whole", "columns"],
)
def test_the_estimate_is_the_float_gradient(dtype, parameters, dynamic):
    stored, reals = {}, {}
    for seed, (name, inputs) in enumerate({"w": 3, "r": 2}.items()):
        # Seven bits, with which no processor's integer product saturates.
        steps = np.random.default_rng(seed).integers(-60, 60, (2, inputs, 8))
        scale, zero = positive(*parameters, seed=seed) / 100, 70 * (dtype == np.uint8)
        stored |= {name: (steps + zero).astype(dtype), f"{name}z": np.full(parameters, zero, dtype)}
        stored[f"{name}s"] = scale
        reals[name] = np.float32(steps * scale.reshape(2, 1, -1)).transpose(0, 2, 1)
    calls = {
        f"com.microsoft.DynamicQuantizeLSTM{LAYOUT}(x, w, r, b, n, h, c, p, ws, wz, rs, rz)": stored,
        f"LSTM{LAYOUT}(x, w, r, b, n, h, c, p)": reals,
    }
    quantized, real = (
        Sample(f"y, y1, y2 = {call}", **GIVEN, **{name: Fixed(x, always=True) for name, x in weights.items()})
        for call, weights in calls.items()
    )
    feeds, sources = real.values, [case.model(dynamic) for case in (quantized, real)]
    rounded, exact = (run(source, feeds) for source in sources)
    for name, value in exact.items():
        np.testing.assert_allclose(rounded[name], value, atol=0.02)

    seeds = {name: normal(*value.shape) for name, value in exact.items()}
    compiled = [compile_model(source, wrt=real.wrt) for source in sources]
    assert count(compiled[0], "DynamicQuantizeLSTM") == 1
    found, want = (gradients(model, feeds, seeds) for model in compiled)
    for name, value in want.items():
        np.testing.assert_allclose(found[name], value, atol=1e-5, err_msg=name)
