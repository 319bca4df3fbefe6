import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import (
    LOCAL,
    assert_tangents_match,
    compile_model,
    count,
    f32,
    manifest,
    nodes,
    normal,
    parse,
    run,
)

from onnx_autodiff import AutodiffError, Derivatives

SINES = """g (float[2] x, int64 n) => (float[2] y) { y = Loop(n, , x) <body =
    step (int64 i, bool c, float[2] v) => (bool d, float[2] u) { d = Identity(c)  u = Sin(v) }> }"""
CONTROL = {
    "branches": """g (float[N, 3] x, float[3] w) => (float[N, 3] y) <float zero = {0}> {
        s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
        y = If(c) <then_branch = a () => (float[N, 3] p) { p = Mul(x, w) },
                   else_branch = b () => (float[N, 3] q) { q = Tanh(x) }> }""",
    "scan": """g (float[N, 3] x, float[3] w) => (float[3] last, float[3, N] y) <float[3] start = {0, 0, 0}> {
        last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
        body = step (float[3] h, float[3] row) => (float[3] next, float[3] out) {
            scaled = Mul(h, w)  total = Add(scaled, row)  next = Tanh(total)  out = Mul(next, row) }> }""",
    "growing state": """g (float[N, 3] x, float[3] w) => (float[M, 3] y) <int64 n = {2}> {
        y = Loop(n, , x) <body = step (int64 i, bool c, float[?, 3] v) => (bool d, float[?, 3] u) {
            d = Identity(c)  scaled = Mul(v, w)  u = Concat<axis=0>(v, scaled) }> }""",
    "sequence": """g (float[N, 3] x, float[3] w) => (float[M, 3] y) <int64 n = {3}> { none = SequenceEmpty()
        all = Loop(n, , none) <body = step (int64 i, bool c, seq(float[?, 3]) s)
            => (bool d, seq(float[?, 3]) t) {
            d = Identity(c)  scaled = Mul(x, w)  t = SequenceInsert(s, scaled) }>
        y = ConcatFromSequence<axis=0>(all) }""",
    "call": f"""g (float[N, 3] x, float[3] w) => (float[N, 3] y) {{ h = local.f(x, w)  y = local.f(h, w) }}
        {LOCAL} f (a, b) => (c) {{ p = Mul(a, b)  c = Sin(p) }}""",
}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", CONTROL)
def test_control_flow_in_every_mode(name, sign):
    source, feeds = parse(CONTROL[name]), {"x": sign * (normal(4, 3) + 1), "w": normal(3)}
    reverse, outputs = compile_model(source, wrt=list(feeds)), run(source, feeds)
    seeds = {port: normal(*outputs[y].shape) for y, port in manifest(reverse)["seeds"].items()}
    assert_tangents_match(compile_model(source, mode="forward", wrt=list(feeds)), reverse, feeds | seeds)

    want = run(reverse, feeds | seeds)["w_grad"]
    blocks = Derivatives(compile_model(source, mode="jacobian", wrt="w"))(feeds).jacobians
    got = sum(np.tensordot(seeds[f"{y}_grad"], row["w"], outputs[y].ndim) for y, row in blocks.items())
    assert_allclose(got, want, atol=1e-4)

    feeds, loss = feeds | {"y_target": normal(*outputs["y"].shape)}, {"loss": "mse,of=y", "wrt": "w"}
    gradient, step = Derivatives(compile_model(source, **loss)), 1e-2 * np.eye(3, dtype="f")
    moved = [[gradient(feeds | {"w": feeds["w"] + s * e}).gradients["w"] for s in (1, -1)] for e in step]
    want = np.array([(up - down) / 2e-2 for up, down in moved])
    hessian = Derivatives(compile_model(source, mode="hessian", **loss))(feeds).hessians["w"]["w"]
    assert_allclose(hessian, want, atol=2e-3 * np.abs(want).max() + 1e-6)
    product = Derivatives(compile_model(source, mode="hvp", **loss))(feeds, tangents={"w": f32(1, 2, 3)})
    assert_allclose(product.hvps["w"], hessian @ f32(1, 2, 3), rtol=1e-4, atol=1e-5)


def test_a_loop_carries_its_tangent_and_stacks_nothing():
    (loop,) = (node for node in nodes(compile_model(SINES, mode="forward")) if node.op_type == "Loop")
    assert (len(loop.input), len(loop.output)) == (4, 2)


def test_the_seed_of_a_transposed_rule_vanishes():
    model = compile_model(
        """g (float[N, T, 4] x, float[4] w) => (float[N, T, 4] y) {
        h = LayerNormalization(x, w)  p = Softmax(h)  y = LogSoftmax<axis=1>(p) }""",
        mode="forward",
    )
    fills = {node.output[0] for node in nodes(model) if node.op_type == "ConstantOfShape"}
    assert {node.op_type for node in nodes(model) if fills.intersection(node.input)} == {"LayerNormalization"}


def test_a_product_costs_one_more_for_each_moving_operand():
    source = "g (float[N, 4] x, float[4, 3] w) => (float[N, 3] y) { y = MatMul(x, w) }"
    products = [count(compile_model(source, mode="forward", wrt=wrt), "MatMul") for wrt in ("x", "*[xw]")]
    assert products == [2, 3]


@pytest.mark.parametrize(
    ("body", "x", "slope"),
    [
        ("r = Relu(x)  y = Sqrt(r)", [-1, 4], [0, 0.25]),
        ("c = Greater(x, zero)  r = Sqrt(x)  y = Where(c, r, zero)", [-1, 0, 4], [0, 0, 0.25]),
        ("c = Greater(x, zero)  r = Log(x)  y = Where(c, r, x)", [0, 2], [1, 0.5]),
        ("e = Exp(x)  y = Tanh(e)", [200, -200], [0, 0]),
        ("r = Reciprocal(x)  y = Atan(r)", [1], [-0.5]),
        ("r = Sqrt(x)  y = Mul(r, zero)", [0, 4], [0, 0]),
        ("s = Mul(x, x)  y = Sqrt(s)", [0, -3], [0, -1]),
    ],
)
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_tangents_are_finite_where_gradients_are(body, x, slope, kind):
    source = (
        f"g ({kind}[N] x) => ({kind}[N] y) <float nought = {{0}}> {{ zero = CastLike(nought, x)  {body} }}"
    )
    x = np.array(x, "f" if kind == "float" else "e")
    found = Derivatives(compile_model(source, mode="forward"))({"x": x}, tangents={"x": np.ones_like(x)})
    assert_allclose(found.tangents["y"], slope, atol=1e-3)
    jacobian = Derivatives(compile_model(source, mode="jacobian"))({"x": x}).jacobians["y"]["x"]
    assert_allclose(jacobian, np.diag(slope), atol=1e-3)


def test_an_inner_tensor_adds_its_tangent_and_a_stopped_one_passes_none():
    source = "g (float[N] x) => (float[N] y) { h = Mul(x, x)  k = Sin(x)  y = Mul(h, k) }"
    x, dx, dh = normal(3), normal(3, seed=1), normal(3, seed=2)
    function = Derivatives(compile_model(source, mode="forward", wrt=["x", "h"], stop_gradient="k"))
    found = function({"x": x}, tangents={"x": dx, "h": dh})
    assert_allclose(found.tangents["y"], (2 * x * dx + dh) * np.sin(x), atol=1e-6)


@pytest.mark.parametrize("flags", [{}, {"recompute": "*"}])
def test_a_stopped_copy_stays_stopped_in_the_second_derivative(flags):
    source = """g (float[2] x) => (float e) {
        k = Identity(x)  s = Mul(x, x)  p = Mul(s, k)  e = ReduceSum<keepdims=0>(p) }"""
    found = Derivatives(compile_model(source, mode="hessian", stop_gradient="k", **flags))({"x": f32(1, 3)})
    assert_allclose(found.hessians["x"]["x"], np.diag([2, 6]))


def test_a_tangent_of_another_shape_is_not_broadcast():
    function = Derivatives(compile_model("g (float[N] x) => (float[N] y) { y = Sin(x) }", mode="forward"))
    with pytest.raises(AutodiffError, match="has_the_wrong_shape"):
        function({"x": [1.0, 2.0]}, tangents={"x": f32(1)})
