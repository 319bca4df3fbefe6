import numpy as np
import pytest
from sampling import Fixed, Sample, positive
from support import compile_model, count, gradients, manifest, run


def layer(quant_type, x):
    """256 bytes, so that every pair of codes occurs."""
    return Sample(
        f"y = com.microsoft.MatMulBnb4<K=64, N=8, block_size=32, quant_type={quant_type}>(x, w, s)",
        x=x,
        w=Fixed(np.arange(256, dtype=np.uint8)),
        s=Fixed(positive(16)),
    )


@pytest.mark.parametrize("quant_type", [0, 1], ids=["FP4", "NF4"])
def test_each_code_stands_for_what_the_kernel_reads(quant_type):
    identity = np.eye(64, dtype=np.float32)
    source = layer(quant_type, identity).model(dynamic=False)
    found = gradients(compile_model(source, wrt="x"), {"x": identity}, {"y": identity[:, :8]})["x"]
    np.testing.assert_allclose(found[:8], run(source, {"x": identity})["y"].T, rtol=1e-6)


def test_lora_adapts_it():
    compiled = compile_model(layer(1, (2, 64)).model(dynamic=False), lora="rank=2")
    shapes = {x.name: tuple(x.dims) for x in compiled.graph.initializer}
    assert [shapes[name] for name in manifest(compiled)["gradients"]] == [(64, 2), (2, 8)]
    assert count(compiled, "MatMulBnb4") == 1


def test_its_scales_are_not_trained_by_default():
    assert list(manifest(compile_model(layer(1, (2, 64)).model(dynamic=False)))["gradients"]) == ["x"]
