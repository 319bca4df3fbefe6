"""Loops that read parts of a capture, or whose state changes shape. No iteration may touch all of either."""

import numpy as np
import pytest
from support import assert_gradients_match, compile_model, count, gradients, manifest, normal, parse, run

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3},
    int64[2] pair = {1, 2}, int64[2] ones = {1, 1}, int64[2] row = {1, 3}, int64 width = {3}>"""
LOOP = """g (float[T, 3] x, float[3] h0, int64 n) => (float[3] y) {constants} {{
    y = Loop(n, , h0) <body = step (int64 i, bool go, float[3] h) => (bool on, float[3] next) {{
        on = Identity(go)  at = Unsqueeze(i, zero)  {read}
        summed = ReduceSum<keepdims=0>(part, zero)  a = Add(summed, h)  next = Sin(a) }}> }}"""
SCAN = """g (float[T, 3] x, float[3] h0, int64[S] steps, float[3, S] u)
    => (float[3] y, float[S, 3] z) {constants} {{
    y, z = Scan(h0, steps, u) <num_scan_inputs=2, scan_input_axes=[0, 1], scan_input_directions=[0, {way}],
        body = step (float[3] h, int64 i, float[3] v) => (float[3] next, float[3] out) {{
        at = Unsqueeze(i, zero)  {read}
        summed = ReduceSum<keepdims=0>(part, zero)  a = Add(summed, h)  next = Sin(a)
        out = Mul(next, v) }}> }}"""
ROW = "end = Add(at, one)  {} = Slice(x, at, end, zero)"
READS = {
    "row": ROW.format("part"),
    "window past the end": "end = Add(at, three)  part = Slice(x, at, end)",
    "strided": "end = Add(at, three)  part = Slice(x, at, end, zero, two)",
    "ragged": "end = Mul(at, two)  part = Slice(x, at, end, zero)",
    "GatherND": "tuples = Unsqueeze(at, zero)  part = GatherND(x, tuples)",
    "GatherElements": "back = Sub(at, two)  all = Expand(back, row)  part = GatherElements(x, all)",
    "ragged Gather": "many = Mod(at, three)  rows = Expand(at, many)  part = Gather(x, rows)",
    "branches": f"""odd = Mod(at, two)  is = Equal(odd, one)  part = If(is) <
        then_branch = t () => (float[?, 3] p) {{ {ROW.format("q")}  p = Mul(q, q) }},
        else_branch = e () => (float[?, 3] r) {{ r = Gather(x, at) }}>""",
    "inner loop": """cells = Loop(width, "") <body = inner (int64 j, bool g) => (bool o, float[1] cell) {
        o = Identity(g)  column = Unsqueeze(j, zero)  both = Concat<axis=0>(at, column)
        tuples = Unsqueeze(both, zero)  cell = GatherND(x, tuples) }>  part = Transpose(cells)""",
}


def scatters_inside(graph, inside=False):
    """The nodes in subgraphs that would write a dense gradient. Pads of vectors only fill up lists."""
    found = sum(inside and node.op_type == "ScatterElements" for node in graph.node)
    found += sum(inside and node.op_type == "Sum" and "x/GradSum" in node.name for node in graph.node)
    return found + sum(scatters_inside(x.g, True) for node in graph.node for x in node.attribute)


@pytest.mark.parametrize("read", READS)
def test_a_loop_scatters_its_reads_once(read):
    source = parse(LOOP.format(constants=CONSTANTS, read=READS[read]))
    model, feeds = compile_model(source, wrt=["x", "h0"]), {"x": normal(5, 3), "h0": normal(3)}
    assert scatters_inside(model.graph) == 0
    assert_gradients_match(source, model, feeds | {"n": np.array(5)})
    unrun = gradients(model, feeds | {"n": np.array(0)}, {"y": normal(3)})
    np.testing.assert_array_equal(unrun["x"], np.zeros((5, 3), "f"), strict=True)
    if "ragged" not in read:
        assert count(model, "SequenceInsert") == 0


@pytest.mark.parametrize(("read", "way"), [("row", 0), ("branches", 1), ("ragged", 0), ("ragged", 1)])
def test_a_scan_scatters_its_reads_once(read, way):
    source = parse(SCAN.format(constants=CONSTANTS, read=READS[read], way=way))
    model = compile_model(source, wrt=["x", "h0", "u"])
    assert scatters_inside(model.graph) == 0
    feeds = {"x": normal(5, 3), "h0": normal(3), "steps": np.array([3, 0, 3, 1]), "u": normal(3, 4)}
    assert_gradients_match(source, model, feeds)


def test_uneven_reads_need_no_sequence_where_weights_are_inputs():
    source = parse(LOOP.format(constants=CONSTANTS, read=READS["ragged"]))
    model = compile_model(source, wrt="x", weights="inputs")
    assert count(model, "SequenceInsert") == 0
    assert_gradients_match(source, model, {"x": normal(5, 3), "h0": normal(3), "n": np.array(5)})


def test_slices_of_an_empty_capture():
    model = compile_model(LOOP.format(constants=CONSTANTS, read=READS["row"]), wrt="x")
    found = gradients(model, {"x": normal(0, 3), "h0": normal(3), "n": np.array(2)}, {"y": normal(3)})
    assert found["x"].shape == (0, 3)


def test_a_prefix_keeps_a_running_total():
    """Listing its entries would take quadratic memory."""
    source = parse(LOOP.format(constants=CONSTANTS, read="part = Slice(x, zero, at)"))
    model = compile_model(source, wrt="x")
    assert scatters_inside(model.graph) == 1
    assert_gradients_match(source, model, {"x": normal(5, 3), "h0": normal(3), "n": np.array(5)})


# The state has 1, 2 or 3 entries. The loop ends by its count or by its condition.
RESHAPING = f"""g (float[3] w, float[K] h0, int64 n, int64 stop) => (float[?] y, float[?] z) {CONSTANTS} {{
    start = Greater(stop, width)
    y, z = Loop(n, start, h0) <body = step (int64 i, bool go, float[?] h)
        => (bool on, float[?] next, float s) {{
        on = Less(i, stop)  at = Unsqueeze(i, zero)  rest = Mod(at, three)  length = Add(rest, one)
        squashed = Sin(h)  s = ReduceMean<keepdims=0>(squashed)
        part = Slice(w, zero, length)  next = Add(part, s) }}> }}"""


@pytest.fixture(scope="module")
def reshaping():
    return compile_model(RESHAPING, wrt=["w", "h0"])


@pytest.mark.parametrize(
    ("n", "stop"), [(0, 9), (9, 0), (1, 9), (256, 999), (257, 999), (999, 255), (999, 600)]
)
def test_a_state_that_changes_shape_is_kept_in_chunks(reshaping, n, stop):
    assert count(reshaping, "Loop") == 3
    feeds = {"w": normal(3) / 2 + 1, "h0": normal(2), "n": np.array(n), "stop": np.array(stop)}
    assert_gradients_match(parse(RESHAPING), reshaping, feeds)


def test_chunks_compile_again(reshaping):
    feeds = {"w": normal(3), "h0": normal(2), "n": np.array(4), "stop": np.array(9)}
    feeds |= {f"{name}_grad": x for name, x in run(parse(RESHAPING), feeds).items()}
    twice = compile_model(reshaping, wrt="w", of="w_grad")
    assert list(manifest(twice)["gradients"]) == ["w"]
    assert_gradients_match(reshaping, twice, feeds)
