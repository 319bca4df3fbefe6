import numpy as np
import pytest
from support import assert_gradients_match, compile_model, count, gradients, normal, parse, run

CONSTANTS = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}, int64[1] two = {2}"
RECURRENCE = """y = Scan(b, a) <num_scan_inputs=1, body = step (float[] h, float[] row) => (float[] next) {
    s = Add(row, h)  next = Tanh(s) }>"""


def source_of(a, b, y, body):
    return parse(f"g (float[{a}] a, float[{b}] b) => (float[{y}] y) <{CONSTANTS}> {{ {body} }}")


def feeds_of(a, b):
    return {"a": normal(*a), "b": normal(*b, seed=1)}


# name: (the declarations of a, b and y, the nodes, the real shapes of a and b)
HARMLESS = {
    "inputs that never meet": (
        "N, 2",
        "N, 2",
        "?, 2",
        "s = Sin(a)  y = Concat<axis=0>(s, b)",
        (3, 2),
        (1, 2),
    ),
    "one name for all axes": ("N, N", "N, N", "N, N", "p = Mul(a, b)  y = Softmax(p)", (2, 3), (2, 3)),
    "a product": ("N, N", "N, N", "N, N", "p = MatMul(a, b)  y = Tanh(p)", (2, 3), (3, 4)),
    "the counts of means": (
        "N, N",
        "N",
        "N, 1",
        "m = ReduceMean(a, one)  k = ReduceMean(b)  y = Mul(m, k)",
        (2, 3),
        (5,),
    ),
    "a reshape": ("N, 2", "N, 2", "?", "c = Concat<axis=0>(a, b)  y = Reshape(c, rest)", (1, 2), (4, 2)),
    "a longer mask": (
        "N, T",
        "N, T",
        "N, T",
        "t = Shape<start=1>(a)  m = Slice(b, zero, t, one)  y = Mul(a, m)",
        (2, 3),
        (2, 5),
    ),
}
MEETING = {
    "a broadcast": ("N, 2", "N, 2", "N, 2", "y = Mul(a, b)", (3, 2), (1, 2)),
    "a broadcast of the first": ("N, 2", "N, 2", "N, 2", "y = Mul(a, b)", (1, 2), (3, 2)),
    "a square": ("N, N", "1", "N, N", "t = Transpose(a)  p = Mul(t, b)  y = Mul(a, p)", (1, 3), (1,)),
    "a batch of products": ("N, 2, 2", "N, 2, 2", "N, 2, 2", "y = MatMul(a, b)", (3, 2, 2), (1, 2, 2)),
    "flattened": (
        "N, T",
        "N, T",
        "?",
        "p = Reshape(a, rest)  q = Reshape(b, rest)  y = Mul(p, q)",
        (2, 3),
        (1, 1),
    ),
    "a loop's state": ("2, N", "N", "N", RECURRENCE, (2, 1), (3,)),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_axes_may_differ_where_nothing_is_assumed(name):
    *declarations, a, b = HARMLESS[name]
    source = source_of(*declarations)
    assert_gradients_match(source, compile_model(source), feeds_of(a, b), directions=1)


@pytest.mark.parametrize("name", MEETING)
def test_an_assumption_that_fails_is_an_error(name):
    *declarations, a, b = MEETING[name]
    source = source_of(*declarations)
    compiled = compile_model(source)
    alike = [
        [3 if dim.dim_param else dim.dim_value for dim in x.type.tensor_type.shape.dim]
        for x in source.graph.input
    ]
    assert_gradients_match(source, compiled, feeds_of(*alike), directions=1)
    feeds = feeds_of(a, b)
    seed = run(source, feeds)["y"]
    with pytest.raises(Exception, match=r"are both named . but differ in size"):
        gradients(compiled, feeds, {"y": seed})


def test_an_input_without_a_gradient_may_be_broadcast():
    """Like one row of positions for a whole batch."""
    source = source_of(*MEETING["a broadcast"][:4])
    assert_gradients_match(source, compile_model(source, wrt="a"), feeds_of((3, 2), (1, 2)))


def test_equal_names_spare_the_sums_over_copies():
    named, unnamed = (compile_model(source_of(x, x, x, "y = Mul(a, b)")) for x in ("N, 2", "?, 2"))
    assert (count(named, "MatMul"), count(unnamed, "MatMul")) == (0, 2)


def test_a_training_step_is_guarded_too():
    source = parse("""g (float[N, 1] a, float[N, 1] b) => (float[N, 1] y) <float[1, 1] w = {0.5}> {
        p = MatMul(b, w)  y = Add(a, p) }""")
    step = compile_model(source, loss="mse", optimizer="sgd,lr=0.1")
    with pytest.raises(Exception, match="axis 0 of a and axis 0 of b are both named N"):
        run(step, feeds_of((3, 1), (1, 1)) | {"y_target": np.zeros((3, 1), np.float32)})
