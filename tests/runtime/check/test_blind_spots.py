"""Faults that one run on ordinary inputs would not show."""

import itertools

import numpy as np
import onnx
import pytest
from support import LOCAL, compile_model, f32, normal, parse

from onnx_autodiff import check

BEND = f"{LOCAL} Bend (a) => (b) {{ b = Sin(a) }}"
SLOPE = """g (float[N, 3] input_0, float[N, 3] output_0_grad) => (float[N, 3] input_0_grad)
    {{ c = Cos(input_0)  right = Mul(c, output_0_grad)  input_0_grad = {}(right) }}"""


def model(body, ports="", **weights):
    parsed = parse(f"g (float[N, 3] x{ports}) => (float[N, 3] y) {{ {body} }} {BEND}")
    parsed.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return parsed


def right_and_flipped(source, **keywords):
    gradients = ({"local::Bend": parse(SLOPE.format(last))} for last in ("Identity", "Neg"))
    return [compile_model(source, gradient=gradient, **keywords) for gradient in gradients]


def statuses(examined, source, inputs=None, **keywords):
    return [examined(compiled, inputs).status for compiled in right_and_flipped(source, **keywords)]


FIRST = "a = MatMul(x, u)  b = local.Bend(a)"
ZEROS = {
    "a head": (model(f"{FIRST}  y = MatMul(b, w)", u=normal(3, 3), w=np.zeros((3, 3), "f")), {}),
    "a gate beside a skip connection": (
        model(f"{FIRST}  g = Tanh(w)  h = Mul(b, g)  y = Add(a, h)", u=normal(3, 3), w=np.zeros(3, "f")),
        {"wrt": ["u", "w"]},
    ),
    "fresh adapters in a step": (
        model(f"{FIRST}  y = MatMul(b, w)", u=normal(3, 3), w=np.zeros((3, 3), "f")),
        {"lora": "rank=2", "loss": "mse", "optimizer": "adamw", "weights": "initializers"},
    ),
}


@pytest.mark.parametrize("name", ZEROS)
def test_a_layer_of_zeros_hides_no_fault(examined, name):
    source, keywords = ZEROS[name]
    assert statuses(examined, source, **keywords) == ["passed", "failed"]


def test_a_gradient_behind_frozen_zeros_is_counted_and_not_passed(examined):
    source = model(
        f"{FIRST}  h = MatMul(b, w)  y = Add(h, c)", u=normal(3, 3), w=np.zeros((3, 3), "f"), c=normal(3)
    )
    report = examined(compile_model(source, wrt=["u", "c"]))
    assert (report.status, report.compared, [x.name for x in report.not_compared]) == ("passed", 1, ["u"])
    assert "Not compared: 1 gradient ('u'" in report.reason
    assert examined(compile_model(source, wrt="u")).status == "inconclusive"


@pytest.mark.parametrize("inputs", [None, {"ids": np.array([5, 9, 200, 3])}], ids=["synthetic", "distinct"])
@pytest.mark.parametrize(("reduction", "status"), [("add", "passed"), ("none", "failed")])
def test_a_lookup_must_add_up_repeated_rows(examined, inputs, reduction, status):
    rows = f"{LOCAL} Rows (a, i) => (b) {{ b = Gather(a, i) }}"
    source = parse(f"g (int64[N] ids) => (float[N] y) {{ y = local.Rows(table, ids) }} {rows}")
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(500), "table"))
    gradient = f"""g (float[500] input_0, int64[N] input_1, float[N] output_0_grad)
        => (float[500] input_0_grad) {{ zeros = Sub(input_0, input_0)
        input_0_grad = ScatterElements<reduction="{reduction}">(zeros, input_1, output_0_grad) }}"""
    compiled = compile_model(source, wrt="table", gradient={"local::Rows": parse(gradient)})
    assert examined(compiled, inputs).status == status


@pytest.mark.parametrize(("forward", "status"), [("Sin(a)", "failed"), ("Sqrt(a)", "inconclusive")])
def test_a_gradient_that_is_not_finite_on_given_inputs_never_passes(examined, forward, status):
    source = parse(
        f"g (float[N] x) => (float[N] y) {{ y = local.F(x) }} {LOCAL} F (a) => (b) {{ b = {forward} }}"
    )
    slope = "c = Cos(input_0)" if "Sin" in forward else "r = Sqrt(input_0)  d = Add(r, r)  c = Reciprocal(d)"
    gradient = f"""g (float[N] input_0, float[N] output_0_grad) => (float[N] input_0_grad) {{ {slope}
        one = Div(input_0, input_0)  k = Mul(c, one)  input_0_grad = Mul(k, output_0_grad) }}"""
    compiled = compile_model(source, gradient={"local::F": parse(gradient)})
    assert examined(compiled, {"x": f32(0.5, 1.5)}).status == "passed"
    report = examined(compiled, {"x": f32(0, 0.5, 1.5)})
    assert (report.status, "not finite" in report.reason) == (status, True)


RARELY = "s = ReduceSum<keepdims=0>(x)  limit = Constant<value_float=1e4>()  c = Greater(s, limit)"
BRANCHES = """<then_branch = t{0} () => (float[N, 3] p{0}) {{ {1} }},
    else_branch = e{0} () => (float[N, 3] q{0}) {{ q{0} = Tanh(x) }}>"""
BENT = BRANCHES.format(0, "p0 = local.Bend(x)")
NESTED = BRANCHES.format(1, f"d = Less(limit, s)  p1 = If(d) {BENT}")
NEVER_RUN = {
    "a branch": f"{RARELY}  y = If(c) {BENT}",
    "a branch in a branch": f"{RARELY}  y = If(c) {NESTED}",
    "a loop": f"""{RARELY}  y = Loop("", c, x) <body = b (int64 i, bool on, float[N, 3] h)
        => (bool more, float[N, 3] next) {{ more = Not(on)  next = local.Bend(h) }}>""",
}


@pytest.mark.parametrize(
    ("stitch", "inputs"), [("safe-add-fwd-outputs", None), ("recompute-all-non-inputs", {"x": normal(2, 3)})]
)
@pytest.mark.parametrize("name", NEVER_RUN)
def test_what_no_input_reaches_is_forced(examined, name, stitch, inputs):
    right, flipped = right_and_flipped(model(NEVER_RUN[name]), stitch=stitch)
    report = examined(right, inputs)
    assert (report.status, report.not_compared) == ("passed", [])
    assert examined(flipped, inputs).status == "failed"


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *itertools.product(NEVER_RUN, ["forward", "jacobian", "hvp"]),
        ("a branch", "hessian"),
        ("a branch in a branch", "hessian"),
    ],
)
def test_it_is_forced_in_the_other_modes_too(name, mode):
    loss = "mse" if mode in ("hvp", "hessian") else None
    right, flipped = right_and_flipped(model(NEVER_RUN[name]), mode=mode, loss=loss, wrt="x")
    report = check(right)
    assert (report.status, report.not_compared) == ("passed", []), report.reason
    assert check(flipped).status == "failed"


def test_a_branch_that_cannot_run_is_counted_with_the_gradients_that_pass_through_it(examined):
    undefined = "m = Mul(x, u)  n = Sub(s, limit)  l = Log(n)  p0 = Mul(m, l)"
    source = model(
        f"{RARELY}  h = If(c) {BRANCHES.format(0, undefined)}  z = Mul(h, u)  y = Mul(z, w)",
        u=normal(3),
        w=normal(3, seed=1),
    )
    report = examined(compile_model(source, wrt=["u", "w"]))
    assert (report.status, report.compared) == ("passed", 1)
    assert [(x.kind, x.name[-11:]) for x in report.not_compared] == [
        ("gradient", "u"),
        ("branch", "then_branch"),
    ]
    assert examined(compile_model(source, wrt="u")).status == "inconclusive"


CONVENTIONS = {
    "a norm at 0": "r = Relu(x)  q = Mul(r, r)  s = ReduceSum(q, last)  n = Sqrt(s)  y = Mul(n, x)",
    "a clipped distance": "d = Sub(x, x)  z = Sub(one, one)  c = Clip(d, z)  n = Sqrt(c)  y = Add(n, x)",
    "atan2 on its axis": "f = Floor(x)  z = Sub(x, f)  a = Exp(x)  q = Div(a, z)  y = Atan(q)",
    "a sigmoid far out": "k = Mul(x, large)  e = Exp(k)  d = Add(e, one)  s = Div(one, d)  y = Add(s, x)",
    "logits of 1e12": "h = Constant<value_float=1e12>()  k = Mul(x, h)  y = LogSoftmax(k)",
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_a_finite_gradient_at_a_singularity_passes(examined, name):
    source = model(CONVENTIONS[name], one=np.float32(1), large=np.float32(200), last=np.array([-1]))
    report = examined(compile_model(source, wrt="x"), {"x": np.array([[0, -1, -2], [1, 2, -3]], "f")})
    assert report.status == "passed", report.reason


def chaos(product):
    """Thirty rounds of a map that triples every error."""
    rounds = " ".join(f"m{i} = {product.format(f'h{i}')}  h{i + 1} = Sin(m{i})" for i in range(30))
    return model(f"h0 = Identity(x)  {rounds}  y = Identity(h30)", k=np.float32(7), r=np.float32(1 / 7))


def test_an_unsteady_source_is_inconclusive_and_a_changed_one_fails(examined, tmp_path):
    compiled, path = compile_model(chaos("Mul({}, k)"), wrt="x"), tmp_path / "source.onnx"
    onnx.save(chaos("Div({}, r)"), path)
    report = examined(compiled, source=path)
    assert (report.status, "unsteady" in report.reason) == ("inconclusive", True)
    onnx.save(model("y = Sin(x)"), path)
    assert examined(compile_model(model("y = Cos(x)")), source=path).status == "failed"


def test_two_ways_to_compute_one_convolution_leave_no_branch_uncompared(examined):
    body = "c = Conv<pads=[1,1,1,1]>(x, w)  y = Relu(c)"
    source = parse(f"g (float[N, 16, 8, 8] x) => (float[N, 32, 8, 8] y) {{ {body} }}")
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(32, 16, 3, 3) / 12, "w"))
    report = examined(compile_model(source))
    assert (report.status, report.not_compared) == ("passed", [])


def test_a_loud_output_does_not_hide_a_fault_in_a_quiet_one(examined):
    text = """g (float[N, 3] x) => (float[N, 3] y, float[N, 3] z) <float k = {2000}>
        { y = local.Bend(x)  z = Mul(x, k) }"""
    assert statuses(examined, parse(text + BEND)) == ["passed", "failed"]


def test_a_loss_may_judge_a_tensor_that_it_does_not_read(examined):
    source = parse("g (float[N, 3] x) => (float[3] y) { p = MatMul(x, w)  s = Squeeze(p)  y = Softmax(s) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(3, 3), "w"))
    assert examined(compile_model(source, loss="cross-entropy")).status == "passed"


def test_a_wrong_gradient_across_a_quantizer_fails(examined):
    body = "b = local.Bend(x)  q = QuantizeLinear(b, s, z)  d = DequantizeLinear(q, s, z)  y = Mul(d, d)"
    source = model(body, s=np.float32(0.005), z=np.int8(3))
    assert statuses(examined, source) == ["passed", "failed"]


def test_outputs_are_compared_on_inputs_that_the_source_accepts(examined, tmp_path):
    # The source's Reshape fails for a negative input, as a kernel may where its decomposition does not.
    text = "g (float[40] x) => (float[40] y) <int64[1] size = {{40}}, float zero = {{0}}> {{ {} }}"
    picky = "k = Greater(x, zero)  c = Compress(x, k)  r = Reshape(c, size)  y = Sin(r)"
    onnx.save(parse(text.format(picky)), source := tmp_path / "source.onnx")
    right, wrong = (compile_model(text.format(f"y = {name}(x)")) for name in ("Sin", "Cos"))
    assert examined(wrong, source=source).status == "failed"
    report = examined(right, source=source)
    assert (report.status, report.not_compared) == ("passed", [])
    report = examined(wrong, {"x": normal(40)}, source=source)
    assert [x.kind for x in report.not_compared] == ["outputs"]
    assert "Not compared: the outputs (the source model does not run)" in report.reason
