import numpy as np
import pytest
from support import normal
from weights import with_weights

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.forward.batch_layout import find_layout

WEIGHTS = {"w": normal(1, 12, 4), "r": normal(1, 12, 4), "square": normal(4, 4), "table": normal(9, 4)}
NUMBERS = {"zero": [0], "one": [1], "two": [2], "first": 0, "second": 1, "flat": [-1, 4], "steps": [5, -1, 4]}
GRU = "all, y = GRU<hidden_size = 4>(s, w, r)"
SWAP = "Transpose<perm = [1, 0, 2]>"
ATTEND = "k = Transpose<perm = [0, 2, 1]>(s)  q = MatMul(s, k)  p = Softmax(q)  y = MatMul(p, s)"
FUNCTION = f'<domain: "local", opset_import: ["": 18]> Swap (a) => (b) {{ b = {SWAP}(a) }}'


def layout(inputs, nodes, functions=""):
    constants = {name: np.array(x) for name, x in NUMBERS.items()}
    model = with_weights(
        f"g ({inputs}) => (float[?, ?, ?] y) {{ {nodes} }} {functions}", **WEIGHTS, **constants
    )
    return find_layout(load_model(model), Options(), {})


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[a, b, 4] x", "s = Identity(x)"),
        ("float[5, 1, 4] x", "p = MatMul(x, square)  s = Relu(p)"),
        ("int64[?, ?] x", "s = Gather(table, x)"),
        ("float[5, 5, 4] x", "f = Reshape(x, flat)  p = Gemm(f, square)  s = Reshape(p, steps)"),
        ("float[a, 4] x", "s = Unsqueeze(x, one)"),
        ("float[a, b, 4] x", "s = Reshape(x, steps)"),
        ("float[a, b, 4] x", "t = local.Swap(x)  s = local.Swap(t)"),
    ],
)
def test_a_recurrent_layer_along_axis_0_is_refused(inputs, nodes):
    with pytest.raises(AutodiffError, match=r"time-major.*axis 0 of 'x'.*GRU"):
        layout(inputs, f"{nodes}  {GRU}", FUNCTION if "local" in nodes else "")


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[a, b, 4] x", f"s = {SWAP}(x)  {ATTEND}"),
        ("float[time, batch, 4] x", "y = MatMul(x, square)"),
        (
            "float[2, b, 4] x",
            "a = Gather(x, first)  b = Gather(x, second)  c = Add(a, b)  y = Unsqueeze(c, one)",
        ),
        ("float[2, b, 4] x", "a = Slice(x, zero, one, zero)  b = Slice(x, one, two, zero)  y = Mul(a, b)"),
        (
            "float[5, b, 4] x",
            """h = Gather(x, first)  last, y = Loop(second, "", h)
            <body = step (int64 t, bool go, float[b, 4] now)
            => (bool on, float[b, 4] next, float[b, 4] out)
            { on = Identity(go)  frame = Gather(x, t)  next = Mul(now, frame)  out = Identity(next) }>""",
        ),
    ],
    ids=["attention", "names", "written out", "sliced", "loop"],
)
def test_other_signs_of_a_time_major_model_get_a_warning(inputs, nodes):
    (warning,) = layout(inputs, nodes).warnings
    assert "axis 0 of 'x'" in warning


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[a, b, 4] x", f"s = {SWAP}(x)  {GRU}"),
        ("float[5, 5, 4] x", f"p = MatMul(x, square)  s = {SWAP}(p)  {GRU}"),
        ("float[a, b, 4] x", f's = Einsum<equation = "btc->tbc">(x)  {GRU}'),
        ("float[a, b, 4] x", f"s = local.Swap(x)  {GRU}"),
        ("float[1, 5, 4] x", f"s = Reshape(x, steps)  {GRU}"),
        ("int64[a, b] x", f"t = Transpose(x)  s = Gather(table, t)  {GRU}"),
        ("float[a, 4] x", f"s = Unsqueeze(x, zero)  {GRU}"),
        ("float[a, b, 4] x", "all, y = GRU<hidden_size = 4, layout = 1>(x, w, r)"),
        ("float[a, b, 4] x", f"s = Identity(x)  {ATTEND}"),
    ],
)
def test_a_batch_first_model_raises_no_alarm(inputs, nodes):
    found = layout(inputs, nodes, FUNCTION if "local" in nodes else "")
    assert (found.warnings, found.axes) == ([], {})


@pytest.mark.parametrize(
    ("batch", "shape", "nodes", "axis"),
    [
        ("N", "1, N, 4", "h = Identity(given)", 1),
        ("?", "2, ?, 4", "h, rest = Split<num_outputs = 2>(given)", 1),
        ("2", "2, 2, 4", "c = Gather(given, second)  h = Unsqueeze(c, zero)", 1),
        ("1", "1, 1, 4", "h = Identity(given)", 1),
        ("N", "N, 1, 4", f"h = {SWAP}(given)", 0),
    ],
)
def test_a_state_has_the_batch_axis_that_its_layer_reads(batch, shape, nodes, axis):
    step = 's = Unsqueeze(x, zero)  all, y = GRU<hidden_size = 4>(s, w, r, "", "", h)'
    found = layout(f"float[{shape}] given, float[{batch}, 4] x", f"{nodes}  {step}")
    assert (found.axes.get("given", 0), found.warnings) == (axis, [])
    assert found.states == (["given"] if axis else [])  # On axis 0, only its name would tell.
    assert found.fixed_batch == (int(batch) if batch.isdigit() else None)


@pytest.mark.parametrize("batch", ["N", "?", "1"])
def test_the_state_of_a_written_out_cell_shows_in_its_shape(batch):
    found = layout(f"float[2, {batch}, 4] state, float[{batch}, 4] x", "y = Add(state, x)")
    assert (found.states, found.axes, found.warnings) == (["state"], {"state": 1}, [])
