import numpy as np
import pytest
from support import assert_gradients_match, compile_model, count, gradients, nodes, normal, parse

STEPS = 9
# Each reads `p`, of shape [2, 24, 3], at step `t`. `k(...)` is a constant vector.
READS = {
    "Gather": lambda t, k: f"Gather<axis=1>(p, {k(2 * t + 1)})",
    "Gather from the end": lambda t, k: f"Gather<axis=-2>(p, {k(-1 - t)})",
    "repeats": lambda t, k: f"Gather<axis=1>(p, {k(t % 4, 20, 20)})",
    "Slice": lambda t, k: f"Slice(p, {k(2 * t)}, {k(2 * t + 2)}, {k(1)})",
    "overlapping": lambda t, k: f"Slice(p, {k(t)}, {k(t + 3)}, {k(1)})",
    "two axes": lambda t, k: f"Slice(p, {k(t, t % 2)}, {k(t + 2, 2)}, {k(1, 2)})",
    "strided": lambda t, k: f"Slice(p, {k(t)}, {k(99)}, {k(1)}, {k(9)})",
    "backwards": lambda t, k: f"Slice(p, {k(t + 2)}, {k(t)}, {k(1)}, {k(-1)})",
    "GatherND": lambda t, k: f"GatherND(p, {k(1, t)})",
    "Split": lambda t, k: f"Split<axis=1>(p, {k(t, 1, 23 - t)})",
}


def unrolled(read, length="24", dtype="float"):
    constants = {}

    def constant(*numbers):
        return constants.setdefault(numbers, f"k{len(constants)}")

    body = "p = Sin(x)  h0 = ReduceMean<keepdims=0>(p)"
    for t in range(STEPS):
        results = f"before{t}, r{t}, after{t}" if read == "Split" else f"r{t}"
        body += f""" {results} = {READS[read](t, constant)}  a{t} = Add(r{t}, h{t})  s{t} = Sin(a{t})
                     h{t + 1} = ReduceMean<keepdims=0>(s{t})"""
    declared = ", ".join(
        f"int64[{len(x)}] {name} = {{{str(list(x))[1:-1]}}}" for x, name in constants.items()
    )
    return parse(f"g ({dtype}[N, {length}, 3] x) => ({dtype} h{STEPS}) <{declared}> {{ {body} }}")


def widest_sum(model):
    return max(len(node.input) for node in nodes(model) if node.op_type == "Sum")


@pytest.mark.parametrize(
    ("read", "length"), [*((read, "24") for read in READS), ("Gather", "T"), ("Gather from the end", "T")]
)
def test_many_reads_give_one_gradient(read, length):
    source = unrolled(read, length)
    model = compile_model(source, wrt="x")
    assert widest_sum(model) == 2
    assert_gradients_match(source, model, {"x": normal(2, 24, 3)})


@pytest.mark.parametrize("read", ["Gather", "Slice"])
def test_pieces_side_by_side_need_no_scatter(read):
    assert count(compile_model(unrolled(read), wrt="x"), "ScatterElements") == 0


def test_slices_past_a_dynamic_end():
    source = unrolled("overlapping", "T")
    model = compile_model(source, wrt="x")
    assert widest_sum(model) == 2
    assert_gradients_match(source, model, {"x": normal(2, STEPS, 3)})


def test_large_shifted_slices_stay_a_sum():
    assert widest_sum(compile_model(unrolled("overlapping", "12"), wrt="x")) == STEPS + 1


def test_half_precision():
    x, found = normal(2, 24, 3).astype("f2"), []
    for name, dtype in ("float16", "f2"), ("float", "f"):
        model = compile_model(unrolled("repeats", dtype=name), wrt="x")
        found.append(gradients(model, {"x": x.astype(dtype)}, {f"h{STEPS}": np.array(1, dtype)})["x"])
    np.testing.assert_allclose(*found, atol=1e-3)
