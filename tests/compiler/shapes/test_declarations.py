"""Files whose declared shapes are those of the run that was traced."""

import numpy as np
import pytest
from support import assert_gradients_match, compile_model, gradients, normal, parse, run

from onnx_autodiff import differentiate
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.build.fixed_rank import with_fixed_rank
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.base.infer_shapes import annotate

SQUEEZED = "u = Unsqueeze(x, one)  s = Squeeze(u)"
FIRST_AXIS_SQUEEZED = """n = Shape<end=1>(x)  c = Equal(n, one)
    s = If(c) <then_branch = a () => (float[3] p) { p = Squeeze(x, zero) },
               else_branch = b () => (q) { q = Identity(x) }>"""
LOOP = """y = Loop(two, "", x) <body = b (int64 i, bool go, float[1, 3] h) => (bool more, float[1, 3] next) {
    more = Identity(go)  r = MatMul(h, w)  t = Tanh(r)  flat = Reshape(t, rest)  f = Sin(flat)
    like = Shape(x)  next = Reshape(f, like) }>"""

# name: (what y is declared as, the value_info, the nodes)
STALE = {
    "a size": ("float[1, 3]", "", "y = MatMul(x, w)"),
    "a size that is computed": ("float[3]", "", "p = MatMul(x, w)  y = Reshape(p, rest)"),
    "an input's name": ("float[N, 3]", "", "p = MatMul(x, w)  t = Tanh(p)  y = Concat<axis=0>(t, p)"),
    "a rank that is inferred": ("float[3]", "", "y = MatMul(x, w)"),
    "a scalar": ("float", "", "p = ReduceSum(x, one)  s = Squeeze(p)  t = Sigmoid(s)  y = Mul(t, k)"),
    "a vector": ("float[3]", ", float[3] s, float[3] t", f"{SQUEEZED}  t = MatMul(s, w)  y = Tanh(t)"),
    "a matrix": ("float[N, 3]", ", float[N, 3] s", f"{SQUEEZED}  t = Mul(s, k)  y = Softmax(t)"),
    "a last axis": (
        "float[6]",
        ", float[3] s, float[3] t",
        f"{SQUEEZED}  t = LpNormalization(s)  y = Concat<axis=-1>(s, t)",
    ),
    "a mean": ("float", ", float[3] s", f"{SQUEEZED}  t = Mul(s, s)  y = ReduceMean<keepdims=0>(t)"),
    "the result of an If": ("float[3]", ", float[3] s", f"{FIRST_AXIS_SQUEEZED}  y = Mul(s, k)"),
    "a loop's ports": ("float[1, 3]", "", LOOP),
}


def source_of(output, value_info, nodes, batch="N"):
    constants = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}, int64 two = {2}"
    inputs = f"float[{batch}, 3] x, float[3, 3] w, float k"
    return parse(f"g ({inputs}) => ({output} y) <{constants}{value_info}> {{ {nodes} }}")


def feeds_of(batch):
    return {"x": normal(batch, 3), "w": normal(3, 3, seed=1), "k": np.array(0.7, np.float32)}


@pytest.mark.parametrize("name", STALE)
def test_the_training_model_runs_wherever_the_source_does(name):
    source = source_of(*STALE[name], batch="N" if "N" in STALE[name][0] else "?")
    compiled = compile_model(source)
    for batch in 1, 3, 4:
        assert_gradients_match(source, compiled, feeds_of(batch), directions=1)


def test_the_seed_of_a_declared_scalar_stays_optional():
    compiled = compile_model(source_of(*STALE["a scalar"]), wrt="k")
    for batch in 1, 4:
        results = run(compiled, feeds_of(batch))
        np.testing.assert_allclose(results["k_grad"], results["y"].sum() / 0.7, rtol=1e-5)


def test_a_declared_rank_serves_a_rule_that_needs_one():
    source = source_of("float[3, 3]", ", float[N, 3] s", f"{SQUEEZED}  t = Transpose(x)  y = MatMul(t, s)")
    assert_gradients_match(source, compile_model(source), feeds_of(4), directions=1)


def test_the_traced_batch_of_an_operator_without_a_schema():
    source = parse("""g (float[N, 3] x, float[N, 3] z) => (float[N, 3] y) <float[1, 3] t> {
        t = com.microsoft.Inverse(x)  y = Mul(t, z) }""")
    feeds, seed = {"x": normal(3, 3), "z": normal(3, 3, seed=1)}, normal(3, 3, seed=2)
    found = gradients(differentiate(source, wrt="t"), feeds, {"y": seed})["t"]
    np.testing.assert_allclose(found, seed * feeds["z"], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "facts"),
    [("a scalar", "float[N]"), ("a vector", "float[N, 3]"), ("the result of an If", "float[?]")],
)
def test_fixing_a_rank(name, facts):
    context = Context(load_model(source_of(*STALE[name])).model, Options())
    annotate(context)
    y = Builder(context).wrap(context.model.graph.outputs[0])
    assert str(with_fixed_rank(y).facts) == facts


@pytest.mark.parametrize("batch", [1, 4])
def test_a_loss_keeps_the_batch_that_was_squeezed(batch):
    compiled = compile_model(source_of(*STALE["a matrix"]), wrt="k", loss="cross-entropy")
    results = run(compiled, feeds_of(batch) | {"y_target": np.zeros(batch, np.int64)})
    assert results["loss"] == pytest.approx(-np.log(results["y"][..., 0]).mean(), rel=1e-5)


@pytest.mark.parametrize("batch", [1, 2])
def test_the_gradient_of_a_tensor_whose_rank_varies(batch):
    model = compile_model("g (float[N, 1, 3] x) => (float[N, 3] y) { s = Squeeze(x)  y = Sin(s) }", wrt="s")
    x = normal(batch, 1, 3)
    found = run(model, {"x": x, "y_grad": np.ones_like(x.squeeze())})["s_grad"]
    assert found.shape == x.squeeze().shape
    np.testing.assert_allclose(found, np.cos(x.squeeze()), rtol=1e-5)
