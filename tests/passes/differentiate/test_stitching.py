import numpy as np
import pytest
from support import LOCAL, compile_model, compile_split, count, f32, manifest, names, normal, parse, run

from onnx_autodiff.compiler.options import STRATEGIES

CHAIN = "g (float[N] x) => (float[N] y) { t = Exp(x)  same = Identity(t)  u = Sin(same)  y = Exp(u) }"


@pytest.mark.parametrize(
    ("keywords", "saved", "read", "recomputed"),
    [
        ({"stitch": "recompute-minimal"}, [], ["x", "y"], 1),
        ({"stitch": "recompute-all-non-inputs"}, [], ["x"], 2),
        ({"stitch": "add-fwd-outputs"}, ["t"], ["t", "y"], 0),
        ({"recompute": "t"}, [], ["x", "y"], 1),
        ({"stitch": "recompute-all-non-inputs", "save": "t"}, ["t"], ["t"], 1),
    ],
)
def test_what_is_saved_and_what_is_recomputed(keywords, saved, read, recomputed):
    forward, backward = compile_split(CHAIN, **keywords)
    assert names(forward.graph.output) == ["y", *saved]
    assert names(backward.graph.input) == [*read, "y_grad"]
    assert count(backward, "Exp") == recomputed
    feeds = {"x": normal(3), "y_grad": normal(3, seed=1)}
    want = run(compile_model(CHAIN), feeds)["x_grad"]
    np.testing.assert_allclose(run(backward, feeds | run(forward, feeds))["x_grad"], want, rtol=1e-5)


def test_a_shape_is_saved_where_that_is_all_that_is_read():
    forward, backward = compile_split("g (float[N, K] x) => (float y) { y = ReduceSum<keepdims=0>(x) }")
    assert names(forward.graph.output) == ["y", "x_shape"]
    assert manifest(backward)["backward"] == {
        "inputs": {"x_shape": {"shape": "x"}, "y_grad": {"gradient": "y"}},
        "outputs": {"x_grad": {"gradient": "x"}},
    }


def test_the_backward_model_has_its_own_copy_of_the_weights_that_it_reads():
    text = """g (float[1, 2] x) => (float[1, 1] y) <float[2, 2] v = {1, 2, 3, 4}, float[2, 1] w = {5, 6}>
        { h = MatMul(x, v)  y = MatMul(h, w) }"""
    _, backward = compile_split(text)
    assert (names(backward.graph.input), names(backward.graph.initializer)) == (
        ["x", "h", "y_grad", "w"],
        ["w"],
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_random_operator_is_never_recomputed(strategy):
    text = """g (float[64] x) => (float[64] y) <float ratio = {0.5}, bool on = {1}>
        { kept = Dropout(x, ratio, on)  y = Mul(kept, x) }"""
    forward, backward = compile_split(text, stitch=strategy, recompute="kept")
    feeds = {"x": np.ones(64, np.float32), "y_grad": np.ones(64, np.float32)}
    outputs = run(forward, feeds)
    np.testing.assert_array_equal(run(backward, feeds | outputs)["x_grad"], 2 * outputs["y"])


def test_a_side_effect_is_neither_repeated_nor_pruned():
    source = parse("g (float[1] x) => (float[1] y) { t = Exp(x)  y = Sin(t)  logged = Abs(x) }")
    for index in 0, 2:
        source.graph.node[index].metadata_props.add(key="autodiff.side_effect", value="true")
    forward, backward = compile_split(source, stitch="recompute-all-non-inputs")
    assert (count(forward, "Abs"), count(backward, "Exp")) == (1, 0)


def test_nothing_in_a_call_with_a_side_effect_is_repeated():
    source = parse(
        f"""g (float[1] x) => (float[1] y) {{ y = local.F(x) }}
        {LOCAL} F (a) => (c) {{ b = Exp(a)  c = Sin(b) }}"""
    )
    source.graph.node[0].metadata_props.add(key="autodiff.side_effect", value="true")
    assert count(compile_model(source, stitch="recompute-all-non-inputs"), "Exp") == 1


def test_one_tensor_is_recomputed_without_a_split():
    assert count(compile_model(CHAIN, recompute="t"), "Exp") == 3


def test_a_gradient_that_two_tensors_share_is_two_outputs():
    model = compile_model("g (float[1] a, float[1] b) => (float[1] y) { y = Add(a, b) }")
    assert run(model, {"a": f32(1), "b": f32(1), "y_grad": f32(3)}) == {"y": 2, "a_grad": 3, "b_grad": 3}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_backward_model_never_runs_a_loop_again(strategy):
    text = """g (int64 n, float[1] x) => (float[1] y) { y = Loop(n, "", x) <
        body = step (int64 i, bool go, float[1] h) => (bool more, float[1] next) {
            more = Identity(go)  next = Sin(h) } > }"""
    forward, backward = compile_split(text, stitch=strategy)
    assert count(backward, "Loop") == 1
    feeds = {"n": np.array(2), "x": f32(1), "y_grad": f32(1)}
    found = run(backward, feeds | run(forward, feeds))["x_grad"]
    np.testing.assert_allclose(found, np.cos(1) * np.cos(np.sin(1)), rtol=1e-5)
