import numpy as np
import pytest
from support import LOCAL, compile_model, count, f32, manifest, normal, parse, run
from weights import export, operators, stored, with_weights

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.pipeline import compile_source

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


LEARNED = {"gain": f32(2, 3), "bias": f32(1, 0), "mean": f32(0.5, 1), "var": f32(2, 1)}
FRESH = {"gain": f32(1, 1), "bias": f32(0, 0), "mean": f32(0, 0), "var": f32(1, 1)}
MERGED = {"one": f32(1, 1), "zero": f32(0, 0)}
PAIRS = {"x": normal(5, 2), "z": normal(5, 2, seed=1) + 2, "y_target": normal(5, 2, seed=2)}


def siamese(weights, kernels="uu", norm="BatchNormalization"):
    reads = "one, zero, zero, one" if weights is MERGED else "gain, bias, mean, var"
    first, second = (
        f"{y}0 = MatMul({x}, {w})  {y} = {norm}({y}0, {reads})"
        for x, w, y in zip("xz", kernels, "pq", strict=True)
    )
    text = f"g (float[N, 2] x, float[N, 2] z) => (float[N, 2] y) {{ {first}  {second}  y = Add(p, q) }}"
    return with_weights(text + FUNCTION * ("local" in text), u=(2, 2), v=(2, 2), **weights)


def tuned_norms(source, **keywords):
    """The tuned model's parameters for each of its two norms."""
    compiled = compile_source(load_model(source), Options.parse(batch_norm="train", **STEP, **keywords))
    results = run(to_proto(compiled.model), PAIRS)
    tuned = export(source, {name: results[output] for name, output in compiled.manifest.state.items()})
    norms = [node for node in tuned.graph.node if "Norm" in node.op_type]
    return [{name: stored(tuned)[name] for name in node.input[1:]} for node in norms]


@pytest.mark.parametrize("weights", [LEARNED, FRESH, MERGED], ids=["learned", "fresh", "merged"])
@pytest.mark.parametrize("norm", ["BatchNormalization", "local.Norm"])
def test_towers_share_a_layer_and_update_it_in_turn(weights, norm):
    source = siamese(weights, norm=norm)
    first, second = tuned_norms(source)
    assert len(first) == 4
    assert list(first) == list(second)
    mean, variance = weights.get("mean", 0), weights.get("var", 1)
    for name in "xz":
        values = PAIRS[name] @ stored(source)["u"]
        mean, variance = 0.9 * mean + 0.1 * values.mean(0), 0.9 * variance + 0.1 * values.var(0)
    np.testing.assert_allclose(list(first.values())[2:], [mean, variance], rtol=1e-5)


def test_merged_layers_behind_different_kernels_are_separated():
    first, second = tuned_norms(siamese(MERGED, kernels="uv"))
    assert len(first | second) == 8


@pytest.mark.parametrize(("modules", "tensors"), [(("a", "b"), 8), (("a", "a"), 4)])
def test_the_exporters_scopes_tell_merged_layers_apart(modules, tensors):
    source = siamese(MERGED)
    for node, module in zip(source.graph.node[1::2], modules, strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(["", module, "batch_norm"]))
    first, second = tuned_norms(source)
    assert len(first | second) == tensors


def test_state_with_statistics_for_each_tower_keeps_them():
    resumed = ["u", "gain", "bias", "mean", "var", "mean_1", "var_1"]
    first, second = tuned_norms(siamese(LEARNED), resumed_state=resumed)
    assert {*first, *second} == set(resumed[1:])


@pytest.mark.parametrize(("shape", "variance"), [((1, 1), 3), ((1, 1, 1), 3), ((1, 1, 2), 2.8)])
def test_one_value_for_each_channel_leaves_the_variance(shape, variance):
    sizes = ", ".join(["N", "1", "T"][: len(shape)])
    text = f"g (float[{sizes}] x) => (float[{sizes}] y) {WEIGHTS} {{ y = {NORM} }}"
    x = np.resize(f32(1, 3), shape)
    found = run(compile_model(text, batch_norm="train", **STEP), {"x": x, "y_target": x})
    np.testing.assert_allclose(found["var_next"], [variance], rtol=1e-6)


def test_merged_layers_on_the_halves_of_one_product_are_separated():
    text = """g (float[N, 2] x) => (float[N, 2] y) { h = MatMul(x, u)  a, b = Split<axis=1, num_outputs=2>(h)
    p = BatchNormalization(a, one, zero, zero, one)  q = BatchNormalization(b, one, zero, zero, one)
    y = Add(p, q) }"""
    first, second = tuned_norms(with_weights(text, u=(2, 4), **MERGED))
    assert len(first | second) == 8
