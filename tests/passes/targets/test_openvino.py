"""Forms that OpenVINO refuses or gets wrong, which this pass or a rule therefore avoids."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_gradients_match, compile_model, count, manifest, nodes, normal, parse, run

RUNNER = Path(__file__).parents[3] / "benchmarks/runtimes/on_openvino.py"
BRANCHING_LOOP = """g (float[N, 8] x, int64 n) => (float[N, 8] y) {
    go = Constant<value = bool {1}>()
    y = Loop(n, go, x) <body = step (int64 i, bool running, float[N, 8] h) => (bool more, float[N, 8] next) {
        more = Identity(running)  wide = Concat<axis=1>(x, h)  a = MatMul(wide, w)  t = Tanh(a)
        odd = Cast<to=9>(i)
        next = If(odd) <
            then_branch = up () => (float[N, 8] p) { b = MatMul(t, v)  s = Sigmoid(b)  p = Add(t, s) },
            else_branch = down () => (float[N, 8] q) { c = MatMul(t, v)  q = Mul(t, c) }> }> }"""
# name: (the model, the shapes of its weights, its inputs)
TRAPS = {
    "a square weight and its transpose": (
        "g (float[N, 32] x) => (float[N, 32] y) { t = Tanh(x)  y = MatMul(t, w) }",
        {"w": (32, 32)},
        {"x": normal(4, 32)},
    ),
    "a kernel that Conv and ConvTranspose share, and a gradient of dynamic size": (
        "g (float[N, 8, H, W] x) => (float[N, 8, A, B] y) { y = Conv<strides=[2, 2]>(x, w) }",
        {"w": (8, 8, 3, 3)},
        {"x": normal(2, 8, 15, 19)},
    ),
    "a branch that reads an output": (
        """g (float[N, 3] x, bool c) => (float[N, 3] y) { y = If(c) <
            then_branch = yes () => (float[N, 3] p) { p = Tanh(x) },
            else_branch = no () => (float[N, 3] q) { q = Sin(x) }> }""",
        {},
        {"x": normal(2, 3), "c": np.array(True)},
    ),
    "a branch in a loop": (
        BRANCHING_LOOP,
        {"w": (16, 8), "v": (8, 8)},
        {"x": normal(2, 8), "n": np.array(3)},
    ),
    "a shape that a branch saves": (
        """g (float[N, 3] x, bool c, int64[1] end) => (float[3] y) { y = If(c) <
            then_branch = yes () => (float[3] p) {
                zero = Constant<value_ints=[0]>()  rows = Slice(x, zero, end, zero)
                p = ReduceSum<keepdims=0>(rows, zero) },
            else_branch = no () => (float[3] q) { q = Sin(w) }> }""",
        {"w": (3,)},
        {"x": normal(4, 3), "c": np.array(True), "end": np.array([2])},
    ),
    "a Scan that reads a weight, and hands a slice on as its state": (
        "g (float[4, 3, 5] x) => (float[4, 1, 3, 2] y) { y = RNN<hidden_size=2>(x, w, r) }",
        {"w": (1, 2, 5), "r": (1, 2, 2)},
        {"x": normal(4, 3, 5)},
    ),
    "a Scan that reads constant axes": (
        """g (float[2] x, float[3, 1, 2] rows) => (float[2] y) <int64[1] axes = {0}> {
            y = Scan(x, rows) <num_scan_inputs = 1,
                body = step (float[2] h, float[1, 2] row) => (float[2] next) {
                    flat = Squeeze(row, axes)  next = Mul(h, flat) }> }""",
        {},
        {"x": normal(2), "rows": normal(3, 1, 2)},
    ),
    "a Scan whose gradient reads no slice": (
        """g (float[3] x, float[T, 3] rows) => (float[3] y) { y = Scan(x, rows) <num_scan_inputs = 1,
            body = step (float[3] h, float[3] row) => (float[3] next) { next = Sub(row, h) }> }""",
        {},
        {"x": normal(3), "rows": normal(4, 3)},
    ),
    "a broadcast that only shows at run time": (
        "g (float[A, B, 4] x, float[C, D, 4] z) => (float[E, F, 4] y) { y = Mul(x, z) }",
        {},
        {"x": normal(2, 3, 4), "z": normal(1, 3, 4)},
    ),
    "a Resize of dynamic size": (
        """g (float[N, 3, 4, W] x) => (float[N, 3, 4, V] y) {
            scales = Constant<value_floats=[1.0, 1.0, 1.0, 2.0]>()
            y = Resize<mode="linear">(x, "", scales) }""",
        {},
        {"x": normal(2, 3, 4, 5)},
    ),
    "a scatter into part of the rows": (
        "g (float[3, 3] x, int64[2, 2] i, float[2, 2] u) => (float[3, 3] y) { y = ScatterElements(x, i, u) }",
        {},
        {"x": normal(3, 3), "i": np.array([[0, 2], [1, 0]]), "u": normal(2, 2)},
    ),
    "a Compress": (
        "g (float[N, K] x, bool[M] c) => (float[N, L] y) { y = Compress<axis=1>(x, c) }",
        {},
        {"x": normal(2, 3), "c": np.array([False, True, True])},
    ),
}


def with_weights(text, shapes):
    model = parse(text)
    for seed, (name, shape) in enumerate(shapes.items()):
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(*shape, seed=seed) / 3, name))
    return model


@pytest.fixture(scope="module")
def run_on_openvino():
    if not find_spec("openvino"):
        pytest.skip("needs the runtimes extra")
    runner = runpy.run_path(str(RUNNER))  # It imports openvino with the telemetry off.
    core = runner["openvino"].Core()
    return lambda model, feeds: core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", runner["SETTINGS"]
    )(feeds)


@pytest.mark.parametrize("trap", TRAPS)
def test_openvino_agrees_with_onnxruntime(trap, run_on_openvino):
    text, weights, inputs = TRAPS[trap]
    source = with_weights(text, weights)
    model = compile_model(
        source, wrt=[*weights, *(name for name, x in inputs.items() if x.dtype.kind == "f")]
    )
    feeds = inputs | {"y_grad": normal(*run(source, inputs)["y"].shape, seed=9)}
    want, got = run(model, feeds), run_on_openvino(model, feeds)
    for name in "y", *manifest(model)["gradients"].values():
        np.testing.assert_allclose(got[name], want[name], rtol=1e-4, atol=1e-4, err_msg=name, strict=True)


@pytest.mark.parametrize(("weights", "is_carried"), [("initializers", False), ("inputs", True)])
def test_a_large_recurrent_weight_is_only_carried_for_other_runtimes(weights, is_carried):
    text = "g (float[T, N, 2] x) => (float[T, 1, N, 256] y) { y = RNN<hidden_size=256>(x, w, r) }"
    model = compile_model(with_weights(text, {"w": (1, 256, 2), "r": (1, 256, 256)}), weights=weights)
    for scan in (node for node in nodes(model) if node.op_type == "Scan"):
        body = next(attribute.g for attribute in scan.attribute if attribute.name == "body")
        own = {*(port.name for port in body.input), *(name for node in body.node for name in node.output)}
        assert own.issuperset(name for node in body.node for name in node.input) == is_carried


def test_only_weights_that_could_be_mistaken_are_read_through_a_copy():
    text = "g (float[N, 4] x) => (float[N, 3] y) { h = MatMul(x, w)  y = MatMul(h, v) }"
    source = with_weights(text, {"w": (4, 4), "v": (4, 3)})
    model = compile_model(source, wrt="x")
    assert count(model, "CastLike") == 1
    assert_gradients_match(source, model, {"x": normal(2, 4)})
