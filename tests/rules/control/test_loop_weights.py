import numpy as np
import pytest
from support import assert_gradients_match, compile_model, gradients, normal, parse

LOOP = """g (float[B, K] x, float[J, K] w, int64 n) => (float[B, K] y) {{
    y = Loop(n, , x) <body = step (int64 i, bool go, float[B, K] h) => (bool on, float[B, K] next) {{
        on = Identity(go)
        {}
        next = Tanh(p)
    }}>
}}"""
FEEDS = {"x": normal(2, 3), "w": normal(3, 3) / 2, "n": np.array(3)}


@pytest.mark.parametrize(
    "product",
    [
        "p = MatMul(h, w)",
        "p = Gemm<transB=1, alpha=0.5>(h, w, x)",
        "q = MatMul(h, w) p = Gemm<transB=1>(q, w)",
        "q = MatMul(x, w) p = Mul(q, h)",
        "v = Sin(w) q = MatMul(h, v) p = MatMul(q, w)",
    ],
)
def test_weights_get_their_gradient_from_all_steps(product):
    source = parse(LOOP.format(product))
    model = compile_model(source)
    assert_gradients_match(source, model, FEEDS)
    unrun = gradients(model, FEEDS | {"n": np.array(0)}, {"y": normal(2, 3)})
    np.testing.assert_array_equal(unrun["w"], np.zeros((3, 3)))


def test_the_weight_gradient_is_one_product_outside_the_loop():
    model = compile_model(LOOP.format("p = MatMul(h, w)"))
    assert [node.op_type for node in model.graph.node].count("Gemm") == 1


def test_a_state_that_may_change_its_width_keeps_the_product_inside_the_loop():
    source = parse(LOOP.format("p = MatMul(h, w)").replace("[J, K] w", "[K, J] w"))
    feeds = FEEDS | {"w": normal(3, 5), "n": np.array(1)}
    assert_gradients_match(source, compile_model(source), feeds)
