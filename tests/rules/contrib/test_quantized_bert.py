import numpy as np
from sampling import Fixed, Sample, positive
from support import compile_model, gradients, normal, run

from onnx_autodiff import check


def test_dynamically_quantized_attention_has_the_gradient_of_the_float_layer():
    rng = np.random.default_rng(0)
    # These lie on the grid that DynamicQuantizeLinear chooses, so nothing is rounded.
    x = np.float32([-128, 127, *rng.integers(-128, 128, 22)]).reshape(2, 3, 4) / 100
    codes, scales = rng.integers(-60, 60, (4, 12)).astype(np.int8), positive(12) / 100
    shared = {"x": x, "b": (12,), "mask": np.int32([[1, 1, 0], [1, 1, 1]])}
    quantized = Sample(
        """q, s, z = DynamicQuantizeLinear(x)
        y = com.microsoft.QAttention<num_heads=2>(q, w, b, s, ws, mask, z)""",
        **shared,
        w=codes,
        ws=Fixed(scales),
    )
    real = Sample(
        "y = com.microsoft.Attention<num_heads=2>(x, w, b, mask)", **shared, w=Fixed(codes * scales)
    )
    sources, seeds = [case.model(dynamic=False) for case in (quantized, real)], {"y": normal(2, 3, 4)}
    np.testing.assert_allclose(*(run(source, real.values)["y"] for source in sources), atol=1e-5)
    compiled = [compile_model(source, wrt=["x", "b"]) for source in sources]
    found, want = (gradients(model, real.values, seeds) for model in compiled)
    for name, value in want.items():
        np.testing.assert_allclose(found[name], value, atol=1e-5)
    assert check(compiled[0]).status == "passed"
