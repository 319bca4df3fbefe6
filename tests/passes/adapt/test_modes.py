import numpy as np
import onnx
import pytest
from support import LOCAL, compile_model, f32, manifest, normal, parse, run

from onnx_autodiff import differentiate
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.passes.adapt.modes import set_for_inference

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


def for_inference(source):
    model = load_model(source).model
    set_for_inference(model)
    tuned = to_proto(model)
    onnx.checker.check_model(tuned, full_check=True)
    assert (tuned.graph.input, tuned.graph.output) == (source.graph.input, source.graph.output)
    return tuned


@pytest.mark.parametrize(
    "source",
    [
        parse(TRAINING),
        parse(TRAINING.replace("training_mode = 1, ", "").replace("m, v", "n, v, m, s"), 9),
        parse(
            TRAINING.replace("BatchNormalization <training_mode = 1, epsilon = 0.0>", "local.F <mode = 1>")
            + f"""{LOCAL} F <mode> (x, a, b, c, d) => (y, m, v)
            {{ y, m, v = BatchNormalization <training_mode: int = @mode, epsilon = 0.0> (x, a, b, c, d) }}"""
        ),
    ],
    ids=["attribute", "outputs", "function"],
)
def test_a_tuned_norm_uses_its_running_statistics(source):
    results = run(for_inference(source), {"x": f32([1], [5])})
    np.testing.assert_allclose(results["y"], [[0.5], [4.5]])
    assert results["m"] == 1


@pytest.mark.parametrize(
    "rest",
    [
        "<float r = {0.5}, bool t = {1}> { y = Dropout(x, r, t) }",
        """{ y = If(c) <
            then_branch = a () => (float[N] p) { t = Constant<value = bool {1}>()
                p = Dropout(x, , t) },
            else_branch = b () => (float[N] q) { q = Neg(x) }> }""",
        f"{{ y = local.F(x, c) }} {LOCAL} F (x, t) => (y) {{ y, mask = Dropout(x, , t) }}",
    ],
    ids=["stored", "branch", "function"],
)
def test_a_tuned_dropout_drops_nothing(rest):
    source, feeds = parse(f"g (float[N] x, bool c) => (float[N] y) {rest}"), ONES | {"c": np.array(True)}
    assert not run(source, feeds)["y"].all()
    assert (run(for_inference(source), feeds)["y"] == 1).all()
