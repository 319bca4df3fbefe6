import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from support import compile_model, count, nodes, normal, parse

from onnx_autodiff import AutodiffError, Derivatives, differentiate
from onnx_autodiff.passes.modes import directions


def layer(inputs, outputs, batch="N"):
    model = parse(
        f"g (float[{batch}, {inputs}] x) => (float[{batch}, {outputs}] y) {{ z = MatMul(x, w)  y = Tanh(z) }}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(inputs, outputs), "w"))
    return model


@pytest.mark.parametrize("entries", [1, 500, 2**17], ids=["one at a time", "in chunks", "at once"])
@pytest.mark.parametrize("batch", ["N", 5])
@pytest.mark.parametrize(("inputs", "outputs"), [(7, 2), (2, 7)])
def test_each_block_has_the_outputs_axes_and_then_the_inputs(inputs, outputs, batch, entries, monkeypatch):
    monkeypatch.setattr(directions, "_CHUNK_ENTRIES", entries)
    x, w = normal(5, inputs), normal(inputs, outputs)
    model = compile_model(layer(inputs, outputs, batch), mode="jacobian", wrt=["x", "w"], of=["y", "z"])
    found = Derivatives(model)({"x": x}).jacobians
    for name, slope in ("y", 1 - np.tanh(x @ w) ** 2), ("z", np.ones((5, outputs))):
        assert_allclose(found[name]["x"], np.einsum("nj,ij,nm->njmi", slope, w, np.eye(5)), atol=1e-5)
        assert_allclose(found[name]["w"], np.einsum("nj,ni,jk->njik", slope, x, np.eye(outputs)), atol=1e-5)
    assert count(model, "Tanh") == sum(node.op_type == "Tanh" for node in model.graph.node) == 1


@pytest.mark.parametrize(("inputs", "outputs", "kind"), [(50, 2, "/grad/"), (2, 50, "/tangent/")])
def test_the_smaller_side_gives_the_directions(inputs, outputs, kind, monkeypatch):
    monkeypatch.setattr(directions, "_CHUNK_ENTRIES", 1)
    model = compile_model(layer(inputs, outputs), mode="jacobian", wrt="x")
    assert {x for x in ("/grad/", "/tangent/") if any(x in node.name for node in nodes(model))} == {kind}


def test_an_empty_batch_has_an_empty_jacobian():
    function = Derivatives(compile_model(layer(3, 2), mode="jacobian", wrt="x"))
    assert function({"x": normal(0, 3)}).jacobians["y"]["x"].shape == (0, 2, 0, 3)


def test_a_random_loop_does_not_run_again_for_each_direction():
    source = """g (float x) => (float[6] y) <int64 n = {1}, float[6] start = {0, 0, 0, 0, 0, 0}> {
        y = Loop(n, , start) <body = step (int64 i, bool c, float[6] v) => (bool d, float[6] u) {
            d = Identity(c)  r = RandomNormal<shape=[6]>()  u = Mul(r, x) }> }"""
    found = Derivatives(compile_model(source, mode="jacobian", wrt="x"))({"x": np.float32(2)})
    assert_allclose(2 * found.jacobians["y"]["x"], found.outputs["y"])


def test_too_large_a_matrix_is_refused_as_it_is_compiled_or_run():
    with pytest.raises(AutodiffError, match=r"40,000 x 40,000 entries.*--mode hvp.*--per-example"):
        compile_model(layer(200, 200), mode="hessian", loss="mse")
    function = Derivatives(compile_model(layer(3, 2), mode="jacobian", wrt="x"))
    with pytest.raises(AutodiffError, match="limit of 268435456 entries"):
        function({"x": normal(10_000, 3)})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mode": "hvp"}, "one scalar.*--loss"),
        ({"mode": "hessian", "loss": "mse,reduction=none"}, "another reduction"),
        ({"mode": "forward", "loss": "mse", "optimizer": "sgd"}, "excludes --mode forward"),
        ({"per_example": True, "loss": "mse", "optimizer": "sgd"}, "excludes --per-example"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(AutodiffError, match=message):
        compile_model(layer(3, 2), **keywords)


def test_a_hessian_compiles_again():
    source = "g (float[N] x) => (float e) { s = Sin(x)  e = ReduceSum<keepdims=0>(s) }"
    third = compile_model(compile_model(source, mode="hessian"), wrt="x", of="x_hessian_x")
    found = Derivatives(third)({"x": normal(3)}, seeds={"x_hessian_x": np.eye(3)})
    assert_allclose(found.gradients["x"], -np.cos(normal(3)), atol=1e-6)


@pytest.mark.filterwarnings("error")
def test_the_sign_in_the_gradient_of_abs_is_not_the_users():
    source = """g (float[3] x) => (float y) {
        a = Abs(x)  s = Sin(a)  y = ReduceSum<keepdims=0>(s) }"""
    x = normal(3)
    for options in {}, {"straight_through": "Sign"}:
        found = Derivatives(differentiate(parse(source), mode="hessian", **options))({"x": x})
        assert_allclose(found.hessians["x"]["x"], np.diag(-np.sin(abs(x))), atol=1e-6)
