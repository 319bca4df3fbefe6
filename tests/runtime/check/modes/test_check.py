import numpy as np
import pytest
from support import compile_model, normal, parse

from onnx_autodiff import check

LAYER = """g (float[N, 3] x) => (float[N, 2] y) <float[3, 2] w = {1, -2, 0.5, 1, -1, 0.3}> {
    z = MatMul(x, w)  y = Tanh(z) }"""
MODES = {
    "reverse": "w_grad",
    "forward": "y_tangent",
    "jacobian": "y_jacobian_w",
    "hvp": "w_hvp",
    "hessian": "w_hessian_w",
}


def compiled(mode, **keywords):
    return compile_model(LAYER, mode=mode, loss="mse" if mode in ("hvp", "hessian") else None, **keywords)


def spoilt(model, output, body):
    """The model with `body` between one of its results, there called `right`, and that output."""
    for node in model.graph.node:
        node.output[:] = ["right" if name == output else name for name in node.output]
    model.graph.node.extend(parse(f"g () => () {{ {body.format(wrong=output)} }}").graph.node)
    return model


@pytest.mark.parametrize("per_example", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_right_model_passes_and_one_that_is_a_tenth_off_fails(mode, per_example):
    model = compiled(mode, per_example=per_example)
    report = check(model)
    assert (report.status, report.compared) == ("passed", 1 + (mode in ("hvp", "hessian"))), report.reason
    wrong = spoilt(model, MODES[mode], "factor = Constant<value_float=1.1>()  {wrong} = Mul(right, factor)")
    assert check(wrong).status == "failed"


def test_tangents_that_are_wrong_only_away_from_zero_fail():
    model = spoilt(compiled("forward"), "y_tangent", "{wrong} = Tanh(right)")
    assert "slope" in check(model).reason


def test_rows_in_another_order_fail():
    body = "a = Constant<value_ints=[-1]>()  b = Constant<value_ints=[-9]>()  c = Constant<value_ints=[0]>()"
    model = spoilt(
        compiled("reverse", per_example=True), "w_grad", body + "  {wrong} = Slice(right, a, b, c, a)"
    )
    assert "not what its examples give alone" in check(model).reason


@pytest.mark.parametrize("mode", MODES)
def test_given_inputs_and_conventions(mode):
    source = LAYER.replace("y = Tanh(z)", "k = Sin(z)  p = Mul(k, z)  y = Tanh(p)")
    model = compile_model(source, mode=mode, loss="mse", stop_gradient="k", wrt=["x", "w"], per_example=True)
    report = check(model, {"x": normal(5, 3), "y_target": normal(5, 2)})
    assert report.status == "passed", report.reason


def test_a_hessian_that_is_truly_zero_passes():
    source = "g (float[N] x) => (float e) { r = Relu(x)  e = ReduceSum<keepdims=0>(r) }"
    assert check(compile_model(source, mode="hessian")).status == "passed"


def test_the_checks_own_inputs_stay_within_the_limit_on_size():
    source = "g (float[N, 2000] x) => (float[N, 2000] y) { y = Tanh(x) }"
    model = compile_model(source, mode="jacobian")
    assert check(model).status == "passed"
    assert check(model, {"x": normal(9, 2000)}).status == "inconclusive"


def test_tangents_that_are_zero_but_for_rounding_do_not_fail():
    source = """g (float[N, 7] x) => (float[N, 7] y) <float[1] shift = {0.3}, float k = {1.7}> {
        s = Mul(shift, k)  z = Add(x, s)  y = Softmax(z) }"""
    assert check(compile_model(source, mode="forward", wrt="shift")).status == "inconclusive"


def test_an_hvp_through_a_mean_of_dynamic_size_passes():
    source = """g (float[N, C, H, W] x) => (float y) {
        p = GlobalAveragePool(x)  s = Sin(p)  y = ReduceSum<keepdims=0>(s) }"""
    report = check(compile_model(source, mode="hvp"))
    assert report.status == "passed", report.reason


def test_a_hessian_through_a_carried_value_that_changes_shape_passes():
    source = """g (int64 n, float[K] x, float[N] w) => (float y) {
        last = Loop(n, "", x) <body = step (int64 i, bool go, float[A] h) => (bool more, float[B] next)
            { more = Identity(go)  next = Mul(h, w) }>
        s = Sin(last)  y = ReduceSum<keepdims=0>(s) }"""
    report = check(compile_model(source, mode="hessian"), {"n": np.array(2), "x": normal(1), "w": normal(3)})
    assert report.status == "passed", report.reason
