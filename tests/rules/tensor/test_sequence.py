import numpy as np
import pytest
from support import LOCAL, assert_gradients_match, compile_model, count, f32, gradients, normal, parse


def test_parts_at_constant_positions_need_no_loop():
    source = parse("""g (float[N, 6] x) => (float[N, 2] y) <int64 two = {2}, int64 zero = {0}> {
        s = SplitToSequence<axis=1>(x, two)
        a = SequenceAt(s, zero)
        b = SequenceAt(s, two)
        y = Mul(a, b)
    }""")
    model = compile_model(source)
    assert_gradients_match(source, model, {"x": normal(3, 6)})
    assert count(model, "Loop") == 0


def test_an_empty_axis_splits_into_no_parts():
    model = compile_model("""g (float[N] x, float[1] w) => (float[M] y) {
        s = SplitToSequence(x)
        t = SequenceInsert(s, w)
        y = ConcatFromSequence<axis=0>(t)
    }""")
    got = gradients(model, {"x": f32(), "w": f32(1)}, {"y": f32(5)})
    assert (got["x"].tolist(), got["w"].tolist()) == ([], [5])


def test_sequences_as_inputs_and_outputs():
    model = compile_model(
        """g (seq(float[?]) s, float[2] x) => (seq(float[?]) t) <int64 zero = {0}> {
            first = SequenceAt(s, zero)
            product = Mul(first, x)
            t = SequenceInsert(s, product)
        }""",
        wrt=["s", "x"],
    )
    feeds = {"s": [f32(1, 2), f32(3)], "x": f32(5, 7)}
    got = gradients(model, feeds, {"t": [f32(1, 1), f32(4), f32(10, 100)]})
    assert [part.tolist() for part in got["s"]] == [[51, 701], [4]]
    assert got["x"].tolist() == [10, 200]


def test_sequences_pass_through_functions():
    source = parse(f"""g (float[2] x) => (float[6] y) {{
            s = SequenceConstruct(x)
            t = local.Grow(s)
            u = local.Grow(t)
            y = ConcatFromSequence<axis=0>(u)
        }}
        {LOCAL} Grow (before) => (after) {{
            end = Constant<value_int=-1>()
            last = SequenceAt(before, end)
            next = Sin(last)
            after = SequenceInsert(before, next)
        }}""")
    assert_gradients_match(source, compile_model(source), {"x": normal(2)})


@pytest.mark.parametrize(("given", "want"), [(f32(3, 4), [3, 4]), (None, [1, 1])])
def test_an_optional_input(given, want):
    model = compile_model(
        """g (optional(float[2]) o, float[2] x) => (float[2] y) {
            present = OptionalHasElement(o)
            y = If(present) <
                then_branch = yes () => (float[2] a) { e = OptionalGetElement(o) a = Mul(e, x) },
                else_branch = no () => (float[2] b) { b = Identity(x) }>
        }""",
        wrt=["o", "x"],
    )
    got = gradients(model, {"o": given, "x": f32(5, 7)}, {"y": f32(1, 1)})
    np.testing.assert_array_equal(got["x"], want)
    assert given is None or got["o"].tolist() == [5, 7]


def test_an_optional_output():
    model = compile_model(
        "g (float[2] x) => (optional(float[2]) y) { square = Mul(x, x) y = Optional(square) }"
    )
    assert gradients(model, {"x": f32(1, 2)}, {"y": f32(1, 10)})["x"].tolist() == [2, 40]


AT_LEAST_2D = """body = b (float[] t) => (float[] u) {
    shape = Shape(t)  rank = Size(shape)  low = Less(rank, two)
    u = If(low) <then_branch = p () => (row) { row = Reshape(t, as_row) },
                 else_branch = q () => (same) { same = Identity(t) }> }"""


@pytest.mark.parametrize("parts", ["SequenceConstruct(x, v, x)", "SplitToSequence<keepdims=0>(x)"])
def test_a_map_without_declared_types(parts):
    """As PyTorch's exporter writes `vstack`."""
    source = parse(f"""g (float[N, 3] x, float[3] v) => (float[M, 3] y)
        <int64 two = {{2}}, int64[2] as_row = {{1, -1}}> {{
        s = {parts}  r = SequenceMap<{AT_LEAST_2D}>(s)  c = ConcatFromSequence<axis=0>(r)
        d = Concat<axis=0>(c, x)  y = Mul(d, v) }}""")
    assert_gradients_match(source, compile_model(source), {"x": normal(2, 3), "v": normal(3)})


def test_a_loop_over_a_sequence_without_declared_types():
    source = parse("""g (float[N, 3] x) => (float[M, 3] y) {
        s = SplitToSequence(x)  n = SequenceLength(s)  none = SequenceEmpty()
        r = Loop(n, "", none) <body = b (int64 i, bool go, done) => (more, longer) {
            more = Identity(go)  t = SequenceAt(s, i)  u = Mul(t, x)  longer = SequenceInsert(done, u) }>
        y = ConcatFromSequence<axis=0>(r) }""")
    assert_gradients_match(source, compile_model(source), {"x": normal(2, 3)})
