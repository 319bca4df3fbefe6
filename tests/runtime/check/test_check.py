"""The check on training models whose gradients are written out, rightly or wrongly."""

import dataclasses
import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
from releases import needs_recent

from onnx_autodiff import AutodiffError, check
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.runtime.check import check as check_module
from onnx_autodiff.runtime.check.check import check_files
from onnx_autodiff.runtime.check.tape import recording

HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1, "com.microsoft": 1]>'


def training(text, wrt="x", of="y", **entries):
    model = onnx.parser.parse_model(HEADER + text)
    seeds, gradients = ({name: f"{name}_grad" for name in names.split()} for names in (of, wrt))
    model.metadata_props.add(key="autodiff", value=Manifest(seeds, gradients, **entries).to_json())
    return model


def unary(body, kind="float", functions="", **entries):
    """A model from x and y_grad to y and x_grad, with some constants at hand."""
    constants = ", ".join(f"{kind} {k} = {{{v}}}" for k, v in (("zero", 0), ("one", 1), ("two", 2)))
    ports = f"({kind}[N] x, {kind}[M] y_grad) => ({kind}[M] y, {kind}[N] x_grad)"
    return training(f"g {ports} <{constants}> {{ {body} }} {functions}", **entries)


def scaled(model, port, factor):
    """A copy of `model` in which one output is multiplied by `factor`."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for node in copy.graph.node:
        for names in node.input, node.output:
            names[:] = ["honest" if name == port else name for name in names]
    copy.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factor), "factor"))
    copy.graph.node.append(onnx.helper.make_node("CastLike", ["factor", "honest"], ["typed"]))
    copy.graph.node.append(onnx.helper.make_node("Mul", ["honest", "typed"], [port]))
    return copy


def saved(model, path):
    onnx.save(model, path)
    return path


SINE = "y = Sin(x)  c = Cos(x)  x_grad = Mul(y_grad, c)"
POSITIVE = "up = Greater(x, zero)  mask = CastLike(up, x)"
RIGHT = {
    "a sine": unary(SINE),
    "float64": unary(SINE, "double"),
    "float16": unary("y = Mul(x, x)  d = Add(x, x)  x_grad = Mul(y_grad, d)", "float16"),
    "a logarithm, which needs positive inputs": unary("y = Log(x)  x_grad = Div(y_grad, x)"),
    "a jump": unary("r = Ceil(x)  y = Mul(r, x)  x_grad = Mul(y_grad, r)"),
    "a Relu": unary(f"y = Relu(x)  {POSITIVE}  x_grad = Mul(y_grad, mask)"),
    "a stopped path": unary("s = Sin(x)  y = Mul(s, x)  x_grad = Mul(y_grad, s)", stopped=["s"]),
    "a stopped tensor's own gradient": unary(SINE, stopped=["x"]),
    "a tie that is split": unary("y = Max(x, x, x)  x_grad = Identity(y_grad)"),
    "a tie that all win": unary("y = Max(x, x)  x_grad = Mul(y_grad, two)", ties="all"),
    "a tiny gradient beside a large one": unary(
        "k = Constant<value_float=1e-9>()  s = Mul(x, k)  y = Add(s, two)  x_grad = Mul(y_grad, k)"
    ),
    "NaN in the branch not selected": unary(
        """n = Abs(x)  m = Neg(n)  r = Sqrt(m)  no = Less(n, zero)  y = Where(no, r, x)
        x_grad = Identity(y_grad)"""
    ),
    "a mask cast like the input": unary(f"{POSITIVE}  y = Add(x, mask)  x_grad = Identity(y_grad)"),
    "an output that is partly infinite": unary(
        "k = Constant<value_floats=[1.0, 0.0, 2.0]>()  l = Log(k)  y = Add(x, l)  x_grad = Identity(y_grad)"
    ),
    "a dropout": unary(
        """on = Constant<value=bool {1}>()  half = Div(one, two)  y, kept = Dropout(x, half, on)
        mask = CastLike(kept, x)  k = Mul(mask, two)  x_grad = Mul(y_grad, k)"""
    ),
    "a random factor inside a function": unary(
        "y, n = local.Noisy(x)  x_grad = Mul(y_grad, n)",
        functions="""<domain: "local", opset_import: ["": 18]>
        Noisy (a) => (b, n) { n = RandomNormalLike(a)  b = Mul(a, n) }""",
    ),
    "a stopped result of a call": unary(
        "s = local.Same(x)  t = local.Same(s)  y = Mul(t, x)  x_grad = Mul(y_grad, t)",
        functions='<domain: "local", opset_import: ["": 18]> Same (a) => (t) { t = Identity(a) }',
        stopped=["s"],
    ),
    "a contributed operator": unary(
        """y = com.microsoft.QuickGelu<alpha=1.0>(x)  s = Sigmoid(x)  t = Sub(one, s)  u = Mul(y, t)
        slope = Add(s, u)  x_grad = Mul(y_grad, slope)"""
    ),
    "a Loop without a condition": unary(
        """n = Constant<value_int=2>()
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[N] h) => (bool more, float[N] next) {
            more = Identity(go)  next = Mul(h, x) }>
        square = Mul(x, x)  three = Add(one, two)  k = Mul(square, three)  x_grad = Mul(y_grad, k)"""
    ),
    "a Scan that runs backwards": unary(
        """total, y = Scan(zero, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_directions=[1],
            body = b (float s, float item) => (float next, float seen) {
                next = Add(s, item)  seen = Identity(next) }>
        axis = Constant<value_int=0>()  x_grad = CumSum(y_grad, axis)"""
    ),
    "a sequence": unary(
        """s = SequenceEmpty()  t = SequenceInsert(s, x)
        u = SequenceMap(t) <body = b (float[N] a) => (float[N] c) { c = Mul(a, two) }>
        y = ConcatFromSequence<axis=0>(u)  x_grad = Mul(y_grad, two)"""
    ),
    "duplicate indices in a scatter": training(
        """g (float[2] x, float[3] y_grad) => (float[3] y, float[2] x_grad)
        <float[3] data = {1, 2, 3}, int64[2] at = {1, 1}>
        { y = ScatterElements(data, at, x)  x_grad = GatherElements(y_grad, at) }"""
    ),
    "an intermediate tensor, and a rank-0 seed": training(
        """g (float[3] x, float y_grad) => (float y, float[3] t_grad) <float y_grad = {1}>
        { t = Sin(x)  y = ReduceSumSquare<keepdims=0>(t)  d = Add(t, t)  t_grad = Mul(d, y_grad) }""",
        wrt="t",
    ),
    "a weight that starts on a kink": training(
        """g (float[3] y_grad, float[3] x) => (float[3] y, float[3] x_grad)
        <float[3] x = {0, 0, 0}, float zero = {0}, float leak = {0.01}>
        { y = LeakyRelu(x)  up = Greater(x, zero)
        low = Mul(y_grad, leak)  x_grad = Where(up, y_grad, low) }"""
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_gradient_passes_and_one_a_tenth_off_fails(name):
    if name == "float64":
        needs_recent("Cos in float64")
    report = check(RIGHT[name])
    assert report.status == "passed", report.reason
    [tensor] = report.tensors
    report = check(scaled(RIGHT[name], f"{tensor}_grad", 1.1))
    assert report.status == "failed", report.reason
    assert f"'{tensor}'" in report.reason
    assert (
        json.loads(json.dumps(dataclasses.asdict(report), allow_nan=False))["tensors"][tensor]["error"] > 0.02
    )


@pytest.mark.parametrize(
    "body",
    [
        "y = Sin(x)  x_grad = Mul(y_grad, zero)",
        f"y = Identity(x)  {POSITIVE}  x_grad = Mul(y_grad, mask)",
        "y = Sin(x)  x_grad = Div(y_grad, zero)",
        "y = Floor(x)  x_grad = Identity(y_grad)",
    ],
    ids=["zeros", "entries left out", "infinite", "an estimate that is not declared"],
)
def test_other_faults_fail(body):
    assert check(unary(body)).status == "failed"


def test_a_gradient_of_the_wrong_shape_fails():
    report = check(unary("y = Identity(x)  x_grad = ReduceSum(y_grad)"))
    assert (report.status, "float32[1]" in report.reason) == ("failed", True)


def test_a_backward_graph_that_does_not_run_fails():
    report = check(unary("y = Sin(x)  s = Constant<value_ints=[77]>()  x_grad = Reshape(y_grad, s)"))
    assert (report.status, "Reshape" in report.reason) == ("failed", True)


def test_one_wrong_tensor_is_found_among_many():
    names = [f"w{i}" for i in range(70)]
    text = f"""g (float[4] y_grad, {", ".join(f"float[4] {w}" for w in names)})
        => (float[4] y, {", ".join(f"float[4] {w}_grad" for w in names)})
        <{", ".join(f"float k{i} = {{{0.85**i:.9f}}}" for i in range(70))}> {{
        {" ".join(f"p{i} = Mul({w}, k{i})  {w}_grad = Mul(y_grad, k{i})" for i, w in enumerate(names))}
        y = Sum({", ".join(f"p{i}" for i in range(70))}) }}"""
    report = check(scaled(training(text, wrt=" ".join(names)), "w33_grad", 0.9))
    assert [name for name, result in report.tensors.items() if result.verdict != "passed"] == ["w33"]


@pytest.mark.parametrize(
    "body",
    [
        """s = ReduceSum(x)  l = Constant<value_floats=[0.3, 1.7, -2.1]>()  t = Add(l, s)  y = Softmax(t)
        gy = Mul(y_grad, y)  total = ReduceSum(gy)  d = Mul(y, total)  dt = Sub(gy, d)  ds = ReduceSum(dt)
        n = Shape(x)  x_grad = Expand(ds, n)""",
        """k = Constant<value_float=14.0>()  t = Add(x, k)  y = Tanh(t)
        square = Mul(y, y)  slope = Sub(one, square)  x_grad = Mul(y_grad, slope)""",
        """k = Constant<value_float=7.0>()  t = Add(x, k)  y = Erf(t)  square = Mul(t, t)  n = Neg(square)
        e = Exp(n)  c = Constant<value_float=1.1283792>()  slope = Mul(e, c)  x_grad = Mul(y_grad, slope)""",
        """y = Div(x, x)  a = Div(y_grad, x)  r = Reciprocal(x)  b = Mul(y_grad, r)  x_grad = Sub(a, b)""",
    ],
    ids=["a shift before a softmax", "a saturated tanh", "a slope too small for float32", "x over x"],
)
def test_a_gradient_that_is_only_rounding_is_not_counted_as_compared(body):
    report = check(unary(body))
    assert (report.status, report.tensors["x"].verdict, report.compared) == ("inconclusive", "unchecked", 0)


def test_the_branch_that_the_first_inputs_miss_is_checked_too():
    branches = """<then_branch = a () => (float[2] r{0}) {{ r{0} = Neg({1}) }},
        else_branch = b () => (float[2] s{0}) {{ s{0} = {2}({1}) }}>"""
    text = f"""g (bool c, float[2] x, float[2] y_grad) => (float[2] y, float[2] x_grad) {{
        y = If(c) {branches.format(0, "x", "Identity")}
        x_grad = If(c) {branches.format(1, "y_grad", "Neg")} }}"""
    assert check(training(text)).status == "failed"
    assert check(training(text), {"c": True, "x": [1.0, 2.0]}).status == "failed"


def test_a_branch_that_needs_other_sizes_is_checked_too():
    body = """n = Size(x)  limit = Constant<value_int=2>()  long = Greater(n, limit)  x_grad = Neg(y_grad)
        y = If(long) <then_branch = a () => (float[N] r) { r = Neg(x) },
            else_branch = b () => (float[N] s) { s = Identity(x) }>"""
    assert check(unary(body)).status == "failed"


def test_four_bit_weights_and_a_map_output_are_no_obstacle():
    model = training(
        """g (float[1, 2] x, float[1, 2] y_grad)
        => (float[1, 2] y, named, float[1, 2] x_grad) <float scale = {0.5}> {
            w = DequantizeLinear(packed, scale)  y = Mul(x, w)  x_grad = Mul(y_grad, w)
            named = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5]>(y) }"""
    )
    model.opset_import[0].version = 21
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    model.graph.initializer.append(onnx.helper.make_tensor("packed", onnx.TensorProto.INT4, [2], [3, -2]))
    assert check(model).status == "passed"
    assert check(scaled(model, "x_grad", 1.1)).status == "failed"


def test_an_estimate_is_not_compared():
    report = check(unary("y = Round(x)  x_grad = Identity(y_grad)", estimated=["x"]))
    assert (report.status, report.tensors["x"].verdict) == ("inconclusive", "estimated")
    assert "estimate" in report.reason


def test_a_kink_that_no_nudge_leaves_is_undecided():
    text = """g (float[3] x, float[3] y_grad) => (float[3] y, float[3] t_grad) <float leak = {0.01}>
        { t = Sub(x, x)  y = LeakyRelu(t)  t_grad = Mul(y_grad, leak) }"""
    report = check(training(text, wrt="t"))
    assert (report.status, report.tensors["t"].verdict) == ("inconclusive", "undecided")


def test_a_gradient_that_does_not_exist_is_undecided():
    body = "b = Neg(two)  e = Div(x, x)  y = Pow(b, e)  l = Log(b)  x_grad = Mul(y_grad, l)"
    assert check(unary(body)).status == "inconclusive"


def test_an_operator_that_onnxruntime_lacks_is_inconclusive():
    report = check(unary("[odd] y = local.Mystery(x)  x_grad = Identity(y_grad)"))
    assert (report.status, "'odd'" in report.reason) == ("inconclusive", True)


ENDLESS = """go = Constant<value=bool {1}>()  x_grad = Identity(y_grad)
    y = Loop("", go, x) <body = b (int64 i, bool on, float[N] h) => (bool more, float[N] next) {
        more = Identity(on)  next = Identity(h) }>"""


def test_an_endless_loop_is_inconclusive(monkeypatch):
    monkeypatch.setattr(recording, "MAX_LOOP_STEPS", 100)
    report = check(unary(ENDLESS))
    assert (report.status, "still running" in report.reason) == ("inconclusive", True)


def test_a_hang_inside_onnxruntime_is_inconclusive(monkeypatch):
    monkeypatch.setattr(check_module, "BASE_SECONDS", 0.3)
    body = ENDLESS.replace("x_grad = Identity(y_grad)", "y = Identity(x)").replace(
        "y = Loop", "x_grad = Loop"
    )
    report = check(unary(body))
    assert (report.status, "time limit" in report.reason) == ("inconclusive", True)


def test_inputs_past_the_size_limit_are_not_synthesised():
    text = """g (float[99999, 99999] x, float y_grad) => (float y, float[99999, 99999] x_grad)
        { y = ReduceSum<keepdims=0>(x)  s = Shape(x)  x_grad = Expand(y_grad, s) }"""
    report = check(training(text))
    assert (report.status, "limit" in report.reason) == ("inconclusive", True)


@pytest.mark.parametrize(("operator", "status"), [("Sin", "passed"), ("Cos", "failed")])
def test_outputs_must_equal_those_of_the_source(tmp_path, operator, status):
    source = tmp_path / "model.onnxtxt"
    source.write_text(f"{HEADER} g (float[N] x) => (float[N] y) {{ y = {operator}(x) }}")
    assert check_files(saved(unary(SINE), tmp_path / "train.onnx"), source=source).status == status


def test_a_split_needs_both_files(tmp_path):
    ports = {"backward": {"inputs": {"y": {"value": "y"}}}}
    forward = training("g (float[N] x) => (float[N] y) { y = Exp(x) }", **ports)
    backward = training(
        "g (float[N] y_grad, float[N] y) => (float[N] x_grad) { x_grad = Mul(y_grad, y) }", **ports
    )
    path = saved(forward, tmp_path / "forward.onnx")
    assert check_files(path, backward=saved(backward, tmp_path / "b.onnx")).status == "passed"
    wrong = saved(scaled(backward, "x_grad", 1.1), tmp_path / "wrong.onnx")
    assert check_files(path, backward=wrong).status == "failed"
    with pytest.raises(AutodiffError, match="--backward"):
        check(path)


def test_weights_that_became_inputs_are_read_from_beside_the_model(tmp_path):
    path = saved(unary("y = Abs(x)  x_grad = Identity(y_grad)"), tmp_path / "train.onnx")
    assert check(path).status == "failed"
    safetensors.numpy.save_file({"x": np.ones(3, np.float32)}, tmp_path / "train.onnx.safetensors")
    assert check(path).status == "passed"


def test_progress_counts_the_gradients():
    heard = []
    check_files(unary(SINE), each_tensor=True, progress=lambda *counts: heard.append(counts))
    assert heard == [(0, 1), (1, 1)]


def test_inputs_may_come_from_a_file_with_seeds(tmp_path):
    np.savez(tmp_path / "inputs.npz", x=[1.0, 2.0], y_grad=[1.0, -1.0])
    assert check(unary(SINE), tmp_path / "inputs.npz").status == "passed"


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "lack 'x'"),
        ({"x": [1.0], "xx": [1.0]}, "Did you mean 'x'"),
        ({"x": [[1.0]]}, "shape"),
        ({"x": [1]}, "type int64"),
        ({"x": [1.0], "y_grad": [1.0, 2.0]}, "seed"),
        ("nowhere.npz", "Cannot read"),
        (__file__, "not an .npz"),
    ],
)
def test_bad_inputs_are_refused(inputs, message):
    with pytest.raises(AutodiffError, match=message):
        check(unary(SINE), inputs)


def test_inputs_are_never_unpickled(tmp_path):
    np.savez(tmp_path / "inputs.npz", x=np.array([{}], object))
    with pytest.raises(AutodiffError, match="Cannot read"):
        check(unary(SINE), tmp_path / "inputs.npz")


def test_a_manifest_that_does_not_fit_is_refused():
    with pytest.raises(AutodiffError, match="'w'"):
        check(unary(SINE, wrt="w"))
