"""The weights that ai.onnx.ml operators keep in attributes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from releases import needs_recent
from support import LOCAL, compile_model, gradients, manifest, normal, parse, run

from onnx_autodiff import AutodiffError, Trainer
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.adapt.export import export_model

X = normal(40, 2)


def numbers(count, seed=0):
    return np.round(normal(count, seed=seed).astype(float), 3).tolist()


def model_of(op_type, attributes):
    label = "string[N] label, " if "strings" in attributes else "int64[N] label, " * ("Classifier" in op_type)
    outputs = "label, y" if label else "y"
    body = f'["fit"] {outputs} = ai.onnx.ml.{op_type}<{attributes}>(x)'
    return parse(f"g (float[N, 2] x) => ({label}float[N, K] y) {{ {body} }}", opset=9)


KERNEL = f'kernel_type="RBF", kernel_params=[0.5, 0.0, 0.0], support_vectors={numbers(12)}'
BINARY = f"{KERNEL}, vectors_per_class=[2, 4], coefficients={numbers(6)}, rho=[0.1], classlabels_ints=[4, 9]"
MODELS = [
    ("LinearRegressor", f"coefficients={numbers(4)}, intercepts=[0.1, 0.2], targets=2"),
    ("LinearRegressor", f"coefficients={numbers(2)}"),
    (
        "LinearClassifier",
        f'coefficients={numbers(2)}, intercepts=[0.1], classlabels_ints=[4, 9], post_transform="LOGISTIC"',
    ),
    (
        "LinearClassifier",
        f'coefficients={numbers(6)}, intercepts={numbers(3)}, classlabels_strings=["a", "b", "c"], '
        'post_transform="SOFTMAX"',
    ),
    ("SVMRegressor", f"{KERNEL}, n_supports=6, coefficients={numbers(6)}, rho=[0.1]"),
    (
        "SVMClassifier",
        f"kernel_params=[0.0, 0.0, 0.0], coefficients={numbers(4)}, rho=[0.1], classlabels_ints=[4, 9]",
    ),
    ("SVMClassifier", BINARY),
    ("SVMClassifier", f"{BINARY}, prob_a=[-2.0], prob_b=[0.1]"),
    (
        "SVMClassifier",
        f"{KERNEL}, vectors_per_class=[1, 2, 3], coefficients={numbers(12, 1)}, rho={numbers(3)}, "
        "classlabels_ints=[4, 9, 2]",
    ),
]


def assert_same_outputs(found, source):
    for name, wanted in run(source, {"x": X}).items():
        if name == "label":
            assert found[name].tolist() == wanted.tolist()
        else:
            np.testing.assert_allclose(found[name], wanted, atol=1e-5)


@pytest.mark.parametrize(("op_type", "attributes"), MODELS)
def test_trained_coefficients_go_back_into_the_attributes(op_type, attributes):
    if op_type == "LinearClassifier" and "LOGISTIC" in attributes:
        needs_recent("a binary classifier's probabilities")
    source = model_of(op_type, attributes)
    trainer = Trainer(compile_model(source, loss="mse", optimizer="sgd,lr=0.1"), threads=1)
    feeds = {"x": X, "y_target": np.full_like(run(source, {"x": X})["y"], 0.5)}
    first = trainer.step(feeds)
    assert_same_outputs(first, source)

    tuned = ir.to_proto(export_model(load_model(source), Options.parse(), dict(trainer.state)))
    onnx.checker.check_model(tuned, full_check=True)
    assert ([node.op_type for node in tuned.graph.node], len(tuned.graph.initializer)) == ([op_type], 0)
    second = trainer.step(feeds)
    assert second["loss"] < first["loss"]
    assert_same_outputs(second, tuned)


def test_the_gradients_of_a_regressor():
    seed = normal(40, 2, seed=1)
    found = gradients(compile_model(model_of(*MODELS[0])), {"x": X}, {"y": seed})
    assert list(found) == ["fit.coefficients", "fit.intercepts"]
    np.testing.assert_allclose(found["fit.coefficients"], seed.T @ X, atol=1e-5)
    np.testing.assert_allclose(found["fit.intercepts"], seed.sum(0), atol=1e-5)


def test_inside_a_function_they_are_constants():
    text = f"""g (float[N, 2] x) => (float[N, 1] y) {{ y = local.Fit(x) }}
        {LOCAL.replace("]", ', "ai.onnx.ml": 3]')} Fit (a) => (b) {{
        b = ai.onnx.ml.LinearRegressor<coefficients=[2.0, 3.0]>(a) }}"""
    compiled = compile_model(text)
    assert list(manifest(compiled)["gradients"]) == ["x"]
    assert gradients(compiled, {"x": X[:1]}, {"y": np.ones((1, 1), "f")})["x"].tolist() == [[2, 3]]


def test_the_sign_of_a_one_class_machine_is_refused():
    with pytest.raises(AutodiffError, match="one_class=0"):
        compile_model(model_of("SVMRegressor", f"{MODELS[4][1]}, one_class=1"))
