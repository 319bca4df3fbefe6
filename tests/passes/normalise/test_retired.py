import pytest
from support import assert_gradients_match, compile_model, manifest, normal, parse

from onnx_autodiff import AutodiffError

CASES = [
    "Affine<alpha=2.0, beta=-1.0>(p)",
    "Affine(p)",
    "Crop<border=[1, 2, 0, 1]>(p)",
    "Crop<border=[2, 1, 0, 0], scale=[3, 2]>(p)",
    "DynamicSlice(p, starts, ends)",
    "DynamicSlice(p, starts, ends, axes)",
    "ImageScaler<scale=0.5, bias=[1.0, -2.0]>(p)",
    "MeanVarianceNormalization(p)",
    "MeanVarianceNormalization<across_channels=1>(p)",
    "MeanVarianceNormalization<normalize_variance=0>(p)",
    "MeanVarianceNormalization<across_channels=1, normalize_variance=0>(p)",
    "ParametricSoftplus<alpha=0.5, beta=2.0>(p)",
    "Scale<scale=3.0>(p)",
    "ScaledTanh<alpha=1.5, beta=0.7>(p)",
    "ThresholdedRelu<alpha=-9.0>(p)",
]


def source_of(node):
    return parse(
        f"""g (float[N, 2, 5, 4] x) => (float[?, ?, ?, ?] y) <float[2, 1, 1] w = {{0.5, -1.5}},
            int64[2] starts = {{1, 0}}, int64[2] ends = {{9, -1}}, int64[2] axes = {{3, 2}}> {{
            p = Mul(x, w)  y = {node} }}""",
        opset=8,
        ir_version=4,
    )


@pytest.mark.parametrize("node", CASES)
def test_matches_the_kernel(node):
    source = source_of(node)
    assert_gradients_match(source, compile_model(source, wrt="x"), {"x": normal(2, 2, 5, 4)}, directions=1)


def test_attributes_do_not_become_weights():
    compiled = compile_model(source_of("ImageScaler<scale=0.5, bias=[1.0, -2.0]>(p)"))
    assert list(manifest(compiled)["gradients"]) == ["w"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("ScaledTanh<alpha=1.0>(p)", "ScaledTanh.*lacks its attribute 'beta'"),
        ("Scale<factor=2.0>(p)", "Scale.*'factor' is unknown"),
        ("Crop<border=[1, 1]>(p)", "Crop.*do not fit"),
    ],
)
def test_refusals(node, message):
    with pytest.raises(AutodiffError, match=message):
        compile_model(source_of(node))
