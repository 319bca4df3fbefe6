import numpy as np
import pytest
from support import LOCAL, compile_model, count, f32, manifest, parse, run
from tuning import export, operators, stored

from onnx_autodiff import AutodiffError

FEEDS = {"x": f32([1], [3]), "y_target": f32([0], [1])}
STEP = {"loss": "mse", "optimizer": "sgd,lr=0.1"}
PORTS = "g (float[N, 1] x) => (float[N, 1] y)"
WEIGHTS = "<float[1] gain = {2}, float[1] bias = {0.5}, float[1] mean = {0}, float[1] var = {3}>"
NORM = "BatchNormalization(x, gain, bias, mean, var)"
FUNCTION = f"{LOCAL} Norm (x, gain, bias, mean, var) => (y) {{ y = {NORM} }}"
MODELS = {
    "plain": parse(f"{PORTS} {WEIGHTS} {{ y = {NORM} }}"),
    "old opset": parse(f"{PORTS} {WEIGHTS} {{ y = {NORM} }}", 9),
    "function": parse(f"{PORTS} {WEIGHTS} {{ y = local.Norm(x, gain, bias, mean, var) }} {FUNCTION}"),
    "constants": parse(
        f"""{PORTS} <float[1] gain = {{2}}, float[1] bias = {{0.5}}>
        {{ mean = Constant <value = float[1] {{0}}> ()  var = Constant <value = float[1] {{3}}> ()
        y = {NORM} }}"""
    ),
}


def step(train):
    results = run(train, FEEDS)
    return {name: results[output] for name, output in manifest(train)["state"].items()}


@pytest.mark.parametrize("kind", MODELS)
def test_statistics_are_carried_and_exported(kind):
    train = compile_model(MODELS[kind], batch_norm="train", **STEP)
    state = step(train)
    np.testing.assert_allclose([state["mean"], state["var"]], [[0.2], [2.8]], rtol=1e-6)
    assert count(train, "BatchNormalization") == 0
    tuned = export(MODELS[kind], state)
    assert operators(tuned) == operators(MODELS[kind])
    wanted = (FEEDS["x"] - 0.2) / np.sqrt(2.8) * state["gain"] + state["bias"]
    np.testing.assert_allclose(run(tuned, FEEDS)["y"], wanted, rtol=1e-4)


def test_a_model_exported_for_training_carries_them_with_an_optimizer_also_off_the_path():
    text = f"""{PORTS} {WEIGHTS}
    {{ h, m, v = BatchNormalization <training_mode = 1> (x, gain, bias, mean, var)  y = Add(h, bias) }}"""
    assert manifest(compile_model(text))["state"] == {}
    train = compile_model(text, stop_gradient="h", wrt="bias", **STEP)
    assert count(train, "BatchNormalization") == 0
    np.testing.assert_allclose(step(train)["mean"], [0.2], rtol=1e-6)


def test_they_are_carried_without_an_optimizer():
    assert list(manifest(compile_model(MODELS["plain"], batch_norm="train"))["state"]) == ["mean", "var"]


@pytest.mark.parametrize("wrt", [None, "w"])
def test_merged_statistics_are_split(wrt):
    source = parse(
        f"""{PORTS} <float[1] one = {{1}}, float[1] zero = {{0}}, float[1] w = {{3}}> {{
        second_mean = Identity(zero)  h = BatchNormalization(x, one, zero, zero, one)  k = Add(h, w)
        y = BatchNormalization(k, one, zero, second_mean, one) }}"""
    )
    state = step(compile_model(source, batch_norm="train", wrt=wrt, **STEP))
    tuned = export(source, state)
    norms = [node for node in tuned.graph.node if node.op_type == "BatchNormalization"]
    means = [stored(tuned)[node.input[3]] for node in norms]
    np.testing.assert_allclose(means, [[0.2], [0.3]], rtol=1e-5)
    assert len({name for node in norms for name in node.input[1:]}) == 8


def test_merged_statistics_stay_merged_where_they_were_not_carried():
    source = parse(
        f"""{PORTS} <float[1] gain = {{1}}, float[1] bias = {{0}}>
        {{ y = BatchNormalization(x, gain, bias, bias, gain) }}"""
    )
    assert list(stored(export(source, step(compile_model(source, **STEP))))) == ["gain", "bias"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            f"""c = Constant <value = bool {{1}}> ()  y = If (c) <
            then_branch = a () => (float[N, 1] p) {{ p = {NORM} }},
            else_branch = b () => (float[N, 1] q) {{ q = Neg(x) }}>""",
            r"inside node .* \(If\).*--batch-norm frozen",
        ),
        ("m = Neg(mean)  y = BatchNormalization(x, gain, bias, m, var)", "'m' is computed"),
    ],
)
def test_refusals(body, message):
    with pytest.raises(AutodiffError, match=message):
        compile_model(f"{PORTS} {WEIGHTS} {{ {body} }}", batch_norm="train")
