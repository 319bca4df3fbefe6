"""scikit-learn pipelines, as skl2onnx writes them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support import compile_model, f32, gradients, manifest, names, normal, parse, run

from onnx_autodiff import AutodiffError, check, differentiate

PIPELINE = """g (float[N, 2] x) => (string[N] label, seq(map(string, float)) zipped) {
    scaled = ai.onnx.ml.Scaler<offset=[1.0, 2.0], scale=[0.5, 2.0]>(x)
    label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings=["a", "b"],
        coefficients=[-1.0, 0.5, 1.0, -0.5], intercepts=[0.1, -0.1], post_transform="LOGISTIC">(scaled)
    probabilities = ai.onnx.ml.Normalizer<norm="L1">(scores)
    zipped = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b"]>(probabilities)
}"""


def test_the_probabilities_before_a_zip_map_are_seeded_and_the_outputs_stay():
    source, x = parse(PIPELINE), normal(3, 2)
    compiled = compile_model(source, wrt="x")
    assert manifest(compiled)["seeds"] == {"probabilities": "probabilities_grad"}
    assert names(compiled.graph.output) == ["label", "zipped", "x_grad"]
    assert compiled.graph.output[1].type == source.graph.output[1].type
    results = run(compiled, {"x": x, "probabilities_grad": np.tile(f32(0, 1), (3, 1))})
    assert results["zipped"] == run(source, {"x": x})["zipped"]
    p = f32(*(row["b"] for row in results["zipped"]))[:, None]
    np.testing.assert_allclose(results["x_grad"], p * (1 - p) * f32(0.5, -1), rtol=1e-4)
    assert check(compiled).status == "passed"


def test_onnx_ir_still_cannot_read_a_map_type():
    with pytest.raises(ir.serde.SerdeError):
        ir.serde.deserialize_model(parse(PIPELINE))


def test_a_missing_value_gets_no_gradient():
    model = parse(
        "g (float[1, 2] x) => (float[1, 2] y) { y = ai.onnx.ml.Imputer<imputed_value_floats=[3.0]>(x) }"
    )
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("replaced_value_float", np.nan))
    found = gradients(compile_model(model), {"x": f32([np.nan, 0])}, {"y": f32([1, 2])})
    assert found["x"].tolist() == [[0, 2]]


def test_the_nan_of_what_computed_a_missing_value_stays_out():
    text = """g (float[N, 2] x) => (float[N, 2] y) {
        root = Sqrt(x)
        y = ai.onnx.ml.Imputer<imputed_value_floats=[3.0, 5.0], replaced_value_float=nan>(root)
    }"""
    results = run(compile_model(text), {"x": f32([-1, 4], [1, -9]), "y_grad": f32([1, 1], [1, 1])})
    assert results["y"].tolist() == [[3, 2], [1, 5]]
    assert results["x_grad"].tolist() == [[0, 0.25], [0.5, 0]]


@pytest.mark.parametrize(
    ("shape", "values"), [((2, 3), [3.0, 5.0]), ((2, 2, 3), [3.0, 5.0]), ((2,), [3.0, 5.0])]
)
def test_an_imputer_fills_in_what_it_did(shape, values):
    kind = f"float{list(shape)}"
    source = parse(
        f"g ({kind} x) => ({kind} y) {{ y = ai.onnx.ml.Imputer<imputed_value_floats={values}>(x) }}"
    )
    feeds = dict.fromkeys(["x", "y_grad"], np.zeros(shape, np.float32))
    assert run(compile_model(source), feeds)["y"].tolist() == run(source, feeds)["y"].tolist()


@pytest.mark.parametrize("norm", ["L1", "L2"])
def test_a_row_of_zeros_has_a_zero_gradient(norm):
    text = f'g (float[1, 2] x) => (float[1, 2] y) {{ y = ai.onnx.ml.Normalizer<norm="{norm}">(x) }}'
    assert gradients(compile_model(text), {"x": f32([0, 0])}, {"y": f32([1, 2])})["x"].tolist() == [[0, 0]]


def test_a_tree_has_no_derivative():
    text = """g (float[N, 1] x) => (float[N, 1] y) {
        y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0], nodes_nodeids=[0],
            nodes_featureids=[0], nodes_modes=["LEAF"], nodes_values=[0.0], nodes_truenodeids=[0],
            nodes_falsenodeids=[0], target_treeids=[0], target_nodeids=[0], target_ids=[0],
            target_weights=[1.0]>(x)
    }"""
    with pytest.warns(UserWarning, match="constant between its thresholds"):
        compiled = differentiate(parse(text))
    assert gradients(compiled, {"x": f32([1])}, {"y": f32([1])})["x"].tolist() == [[0]]


def test_a_binary_probit_classifier_is_refused():
    text = """g (float[N, 1] x) => (float[N, 2] y) {
        label, y = ai.onnx.ml.LinearClassifier<classlabels_ints=[0, 1], coefficients=[1.0], intercepts=[0.0],
            post_transform="PROBIT">(x)
    }"""
    with pytest.raises(AutodiffError, match="PROBIT"):
        compile_model(text)
