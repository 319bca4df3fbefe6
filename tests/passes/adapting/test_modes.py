import numpy as np
import pytest
from support import LOCAL, compile_model, f32, manifest, normal, parse, run

from onnx_autodiff import differentiate

TRAINING = """g (float[N, 1] x) => (float[N, 1] y, float[1] m)
<float[1] gain = {2}, float[1] bias = {0.5}, float[1] mean = {1}, float[1] var = {4}>
{ y, m, v = BatchNormalization <training_mode = 1, epsilon = 0.0> (x, gain, bias, mean, var) }"""
ONES = {"x": np.ones(1000, np.float32), "y_grad": np.ones(1000, np.float32)}


def test_frozen_uses_the_running_statistics_and_leaves_them():
    train = compile_model(TRAINING, batch_norm="frozen", optimizer="sgd", loss="mse,of=y")
    results = run(train, {"x": f32([1], [5]), "y_target": normal(2, 1)})
    np.testing.assert_allclose(results["y"], [[0.5], [4.5]])
    assert results["m"] == 1
    assert "mean" not in manifest(train)["state"]


@pytest.mark.parametrize(
    "source",
    [
        parse("g (float[N] x) => (float[N] y) { y = Dropout <ratio = 0.5> (x) }", 10),
        parse("g (float[N] x) => (float[N] y) { y = Dropout(x) }"),
        parse(
            f"g (float[N] x) => (float[N] y) {{ y = local.F(x) }} {LOCAL} F (x) => (y) {{ y = Dropout(x) }}"
        ),
    ],
)
def test_dropout_on(source):
    results = run(compile_model(source, dropout="on"), ONES)
    assert set(results["y"]) == {0, 2}
    np.testing.assert_array_equal(results["x_grad"], results["y"])


def test_dropout_on_before_the_first_weight():
    text = "g (float[N] x) => (float[N] y) <float[1] w = {1.5}> { d = Dropout(x)  y = Mul(d, w) }"
    assert set(run(compile_model(text, dropout="on", wrt="w"), ONES)["y"]) == {0, 3}


def test_dropout_off():
    text = "g (float[N] x) => (float[N] y) <float r = {0.5}, bool t = {1}> { y = Dropout(x, r, t) }"
    train = compile_model(text, dropout="off")
    assert all((values == 1).all() for values in run(train, ONES).values())


@pytest.mark.parametrize(
    ("keywords", "message"), [({"batch_norm": "train"}, "probably fused"), ({"dropout": "on"}, "no Dropout")]
)
def test_nothing_to_switch_is_a_warning(keywords, message):
    with pytest.warns(UserWarning, match=message):
        differentiate(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }"), **keywords)
