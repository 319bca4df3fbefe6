import numpy as np
import pytest
from support import LOCAL, compile_model, count, f32, gradients, manifest, names, parse

from onnx_autodiff import AutodiffError, differentiate

LAYERS = """g (float[N, 2] x) => (float[N, 2] y, int64[N, 1] label)
    <float[2, 2] "fc.w" = {1, 2, 3, 4}, float[2] "fc.b" = {0.5, -0.5}, float scale = {0.1},
     float[2] vote = {1, 3}>
    { "fc.product" = MatMul(x, "fc.w")  shifted = Add("fc.product", "fc.b")  y = Mul(shifted, scale)
      biased = Add(y, vote)  [decide] label = ArgMax<axis=1>(biased) }"""


def required(**keywords):
    return list(manifest(compile_model(LAYERS, **keywords))["gradients"])


def test_a_default_weight_that_no_gradient_reaches_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="no gradient reaches them.*'vote'"):
        model = differentiate(parse(LAYERS))
    assert names(model.graph.input) == ["x", "y_grad", "fc.w", "fc.b"]
    assert names(model.graph.output) == ["y", "label", "fc.w_grad", "fc.b_grad"]


def test_a_named_one_is_an_error_that_says_what_blocks_it():
    with pytest.raises(AutodiffError, match=r"'vote'.*decide"):
        required(wrt=["fc.w", "vote"])
    assert required(wrt=["fc.w", "vote"], allow_unused=True) == ["fc.w", "vote"]


def test_a_glob_prefers_weights_and_inputs_to_intermediate_tensors():
    assert required(wrt="fc.*") == ["fc.w", "fc.b"]
    assert required(wrt=["shift*", "x"]) == ["shifted", "x"]
    assert required(freeze="*.w") == ["fc.b"]


def test_a_required_constant_may_be_overridden():
    model = compile_model("g (float[1] x) => (float[1] y) <float n = {2}> { y = Pow(x, n) }", wrt=["x", "n"])
    found = gradients(model, {"x": f32(2), "n": np.array(3, np.float32)}, {"y": f32(1)})
    np.testing.assert_allclose(found["x"], [12])


def test_a_stopped_tensor_gets_its_gradient_and_passes_none_on():
    text = "g (float[1] x) => (float[1] y) { h = Neg(x)  y = Mul(x, h) }"
    model = compile_model(text, wrt=["x", "h"], stop_gradient="h")
    assert gradients(model, {"x": f32(3)}, {"y": f32(1)}) == {"x": -3, "h": 3}


def test_an_unknown_operator_off_the_path_is_no_obstacle():
    text = "g (float[2] x) => (float[2] y) <float[2] h> { h = local.Mystery(x)  y = Sin(h) }"
    assert count(compile_model(text, wrt="h"), "Cos") == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"wrt": "shfited"}, "Did you mean 'shifted'"),
        ({"of": "label"}, "int64"),
        ({"freeze": "*"}, "frozen"),
        ({"wrt": "x", "stop_gradient": "shifted"}, "cuts it off at 'shifted'"),
        ({"ties": "last"}, "split, all, first"),
        ({"wrt": 3}, "string"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(AutodiffError, match=message):
        required(**keywords)


def test_a_tensor_inside_a_function_cannot_be_selected():
    text = f"""g (float[1] x) => (float[1] y) {{ y = local.F(x) }}
        {LOCAL} F (a) => (c) {{ b = Exp(a)  c = Sin(b) }}"""
    with pytest.raises(AutodiffError, match="top graph only"):
        compile_model(text, wrt="b")


def test_a_shape_beside_the_path_is_not_blamed():
    text = """g (float[2] x, float[2] z) => (float[2] y, int64[1] n) {
        n = Shape(x)  e = Exp(x)  i = Cast<to=7>(e)  f = Cast<to=1>(i)  y = Add(f, z) }"""
    with pytest.raises(AutodiffError, match=r"through node '.*' \(Cast\)"):
        compile_model(text, wrt="x")


def test_a_stop_gradient_that_jax2onnx_left_as_a_copy_is_pointed_out():
    source = parse("g (float[2] x) => (float[2] y) { stop_out_0 = Identity(x)  y = Mul(x, stop_out_0) }")
    source.producer_name = "jax2onnx"
    with pytest.warns(UserWarning, match="--stop-gradient 'stop_out"):
        differentiate(source)
