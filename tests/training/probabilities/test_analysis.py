import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import LOCAL, compile_model, count, f32, manifest, normal, parse, run

from onnx_autodiff import AutodiffError, differentiate

# Far enough apart for every probability to round to 0 or 1, and near enough for exp(x) to be finite.
X = f32([70, 0, -70], [1, 2, 0])
LABELS, SHARES = np.array([2, 0]), f32([0, 0.5, 0.5], [1, 0, 0])
CONSTANTS = """int64[2] rows = {-1, 3}, int64[2] column = {-1, 1}, int64[1] first = {0}, int64[1] last = {1},
    int64[1] third = {3}, int64 zero = {0}, float one = {1}, float two = {2}, float half = {0.5},
    float tiny = {1e-7}, float most = {0.9999999}, float step = {0.004}, uint8 code = {0}"""
FUNCTIONS = f"""{LOCAL} Probabilities (a) => (b) {{ b = Softmax(a) }}
    {LOCAL} Head (a) => (b) {{ c = local.Probabilities(a)  b = Transpose(c) }}
    {LOCAL} Power (a) => (b) {{ b = Exp(a) }}
    {LOCAL} Total (a) => (b) {{ axes = Constant<value_ints=[1]>()  b = ReduceSum(a, axes) }}"""


def model(body, kind="float", shape="N, 3"):
    functions = FUNCTIONS if "local." in body else ""
    return f"g ({kind}[N, 3] x) => ({kind}[{shape}] y) <{CONSTANTS}> {{ {body} }} {functions}"


def branches(then, otherwise):
    return f"""n = Size(x)  c = Greater(n, third)  y = If(c) <
        then_branch = a () => (float[N, 3] u) {{ {then} }},
        else_branch = b () => (float[N, 3] v) {{ {otherwise} }}>"""


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def log_sigmoid(x):
    return -np.logaddexp(0, -x)


def assert_loss(compiled, formula, x, target, rtol=1e-4, atol=1e-5):
    """`formula` gives the loss in float64, and its central differences the gradient."""
    results, x = run(compiled, {"x": x, "y_target": target}), x.astype(float)
    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [(formula(x + step) - formula(x - step)) / 2e-5 for step in steps]
    assert_allclose(results["loss"], formula(x), rtol=rtol, equal_nan=False)
    assert_allclose(results["x_grad"].ravel(), slopes, rtol=rtol, atol=atol, equal_nan=False)


def picked(log_p):
    return lambda x: -log_p(x)[np.arange(len(x)), LABELS[: len(x)]].mean()


def binary(log_p, log_q, target=SHARES):
    return lambda x: -np.mean(target * log_p(x) + (1 - target) * log_q(x))


EXP = "e = Exp(x)  s = ReduceSum(e, last)"
SHIFTED = "m = ReduceMax(x, last)  d = Sub(x, m)  e = Exp(d)"
SOFTMAXES = [
    "y = Softmax(x)",
    "y = LogSoftmax(x)",
    "p = Softmax(x)  a = Cast<to=11>(p)  b = Reshape(a, rows)  c = Cast<to=1>(b)  y = Identity(c)",
    "t = Transpose(x)  p = Softmax<axis=0>(t)  y = Transpose(p)",
    't = Transpose(x)  p = Softmax<axis=0>(t)  y = Einsum<equation="ij->ji">(p)',
    "p = Softmax(x)  u = Unsqueeze(p, last)  y = Gather<axis=1>(u, zero)",
    "p = Softmax(x)  a, b = Split<axis=1, num_outputs=2>(p)  y = Concat<axis=1>(a, b)",
    "p = Softmax(x)  q = Concat<axis=1>(p, x)  y = Slice(q, first, third, last)",
    "p = Softmax(x)  y = Clip(p, tiny, most)",
    "p = Softmax(x)  q = Add(p, tiny)  y = Log(q)",
    "p = LogSoftmax(x)  y = Exp(p)",
    "p = Softmax(x)  q = QuantizeLinear(p, step, code)  y = DequantizeLinear(q, step, code)",
    'p = Softmax(x)  y = ai.onnx.ml.Normalizer<norm="L1">(p)',
    f"{EXP}  y = Div(e, s)",
    f"{EXP}  again = Exp(x)  t = Add(tiny, s)  r = Reciprocal(t)  y = Mul(r, again)",
    f"{SHIFTED}  s = ReduceSum<keepdims=0>(e, last)  t = Reshape(s, column)  y = Div(e, t)",
    f"{SHIFTED}  s = ReduceSum(e, last)  l = Log(s)  t = Add(l, m)  q = Sub(x, t)  y = Exp(q)",
    "l = ReduceLogSumExp(x, last)  q = Sub(x, l)  y = Exp(q)",
    "t = local.Head(x)  y = Transpose(t)",
    "e = local.Power(x)  s = local.Total(e)  y = Div(e, s)",
    branches("u = local.Probabilities(x)", "v = Identity(x)"),
    branches("u = Identity(x)", "v = Softmax(x)"),
    "p = Softmax(x)  " + branches("u = Identity(p)", "v = LogSoftmax(x)"),
]


@pytest.mark.parametrize("body", SOFTMAXES)
def test_cross_entropy_reaches_the_logits(body):
    with pytest.warns(UserWarning, match="'y' went through .*Softmax, so cross-entropy uses the logits"):
        compiled = differentiate(parse(model(body)), loss="cross-entropy", wrt="x")
    assert_loss(compiled, picked(log_softmax), X, LABELS)


SIGMOIDS = [
    "y = Sigmoid(x)",
    "n = Neg(x)  e = Exp(n)  s = Add(e, one)  y = Reciprocal(s)",
    "e = Exp(x)  s = Add(one, e)  y = Div(e, s)",
    "h = Mul(x, half)  t = Tanh(h)  u = Mul(half, t)  y = Add(u, half)",
    "h = Div(x, two)  t = Tanh(h)  u = Add(t, one)  y = Div(u, two)",
    "n = Neg(x)  p = Sigmoid(n)  y = Sub(one, p)",
    "n = Neg(x)  s = Softplus(n)  l = Neg(s)  y = Exp(l)",
    "p = Sigmoid(x)  q = Max(p, tiny)  y = Min(most, q)",
    "p = Sigmoid(x)  u = Unsqueeze(p, last)  v = Concat<axis=1>(u, u)  y = ReduceMean<keepdims=0>(v, last)",
    branches("u = Sigmoid(x)", "v = Identity(x)"),
]


@pytest.mark.parametrize("body", SIGMOIDS)
def test_bce_reaches_the_logits(body):
    compiled = compile_model(model(body), loss="bce-with-logits", wrt="x")
    assert_loss(compiled, binary(log_sigmoid, lambda x: log_sigmoid(-x)), X, SHARES)


def test_bce_on_a_softmax_is_exact_where_one_class_takes_all():
    def log_rest(x):
        return np.stack([np.logaddexp.reduce(np.delete(log_softmax(x), i, 1), 1) for i in range(3)], 1)

    assert_loss(
        compile_model(model("y = Softmax(x)"), loss="bce-with-logits"),
        binary(log_softmax, log_rest),
        X,
        SHARES,
    )


def ensemble(x):
    return np.logaddexp(log_softmax(x), log_softmax(2 * x)) - np.log(2)


BOTH = "p = Softmax(x)  z = Mul(x, two)  q = Softmax(z)"


@pytest.mark.parametrize(
    ("body", "log_p"),
    [
        (f"{BOTH}  y = Mean(p, q)", ensemble),
        (f"{BOTH}  s = Add(p, q)  y = Mul(s, half)", ensemble),
        (f"{BOTH}  y = Sum(p, q)", ensemble),
        (f"{BOTH}  y = Mul(p, q)", lambda x: log_softmax(3 * x)),
        ('p = Sigmoid(x)  y = ai.onnx.ml.Normalizer<norm="L1">(p)', lambda x: log_softmax(log_sigmoid(x))),
        ("y = Sigmoid(x)", lambda x: log_softmax(log_sigmoid(x))),
        (
            """p = Sigmoid(x)  s = ReduceSum(p, last)  b = Cast<to=9>(s)  n = Not(b)  none = Cast<to=1>(n)
            q = Add(p, none)  m = Mul(none, two)  t = Add(s, m)  y = Div(q, t)""",
            lambda x: log_softmax(log_sigmoid(x)),
        ),
        (
            "z = Slice(x, first, last, last)  p = Sigmoid(z)  q = Sub(one, p)  y = Concat<axis=1>(p, p, q)",
            lambda x: log_softmax(log_sigmoid(x[:, :1] * [1, 1, -1])),
        ),
    ],
)
def test_combinations_of_probabilities(body, log_p):
    assert_loss(compile_model(model(body), loss="cross-entropy", wrt="x"), picked(log_p), X, LABELS)


@pytest.mark.parametrize(
    ("loss", "on_logits", "target"),
    [
        ("nll", "cross-entropy", LABELS),
        ("kl-div", "kl-div,logits", SHARES),
        ("kl-div,logits", "kl-div,logits", SHARES),
    ],
)
def test_every_loss_on_logarithms_reaches_the_logits(loss, on_logits, target):
    feeds = {"x": X, "y_target": target}
    got = run(compile_model(model(f"{EXP}  y = Div(e, s)"), loss=loss), feeds)
    want = run(compile_model(model("y = Identity(x)"), loss=on_logits), feeds)
    for name in "loss", "x_grad":
        assert_allclose(got[name], want[name], rtol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    ("body", "logits"),
    [
        ("p = Sigmoid(x)  y = Mul(x, p)", lambda x: x * np.exp(log_sigmoid(x))),
        ("p = Sigmoid(x)  y = Mul(p, two)", lambda x: 2 * np.exp(log_sigmoid(x))),
        ("p = Softmax(x)  y = Add(x, p)", lambda x: x + np.exp(log_softmax(x))),
        ("n = Neg(x)  s = ReduceL1(n, last)  y = Div(n, s)", lambda x: -x / x.sum(1, keepdims=True)),
        ("t = Tanh(x)  y = Mul(t, half)", lambda x: np.tanh(x) / 2),
        ("e = Exp(x)  s = ReduceSum(x, last)  y = Div(e, s)", lambda x: np.exp(x) / x.sum(1, keepdims=True)),
    ],
)
def test_other_tensors_stay_logits(body, logits):
    compiled = compile_model(model(body), loss="cross-entropy", wrt="x")
    assert_loss(compiled, picked(lambda x: log_softmax(logits(x))), 1 + np.abs(normal(2, 3)), LABELS)


@pytest.mark.parametrize(
    "ending",
    [
        "s = SequenceConstruct(p, p)  y = SequenceAt(s, zero)",
        "e = SequenceEmpty()  s = SequenceInsert(e, p)  y = ConcatFromSequence<axis=0>(s)",
        "s = SplitToSequence(p)  y = ConcatFromSequence<axis=0>(s)",
    ],
)
def test_probabilities_that_pass_through_a_sequence(ending):
    compiled = compile_model(model(f"p = Softmax(x)  {ending}"), loss="cross-entropy", wrt="x")
    assert_loss(compiled, picked(log_softmax), normal(2, 3), LABELS)


def test_a_function_that_gives_logits_stays_a_function():
    assert count(compile_model(model("y = local.Power(x)"), loss="cross-entropy"), "Power") == 1


@pytest.mark.parametrize(
    ("body", "shares"),
    [
        ("r = Relu(x)  s = ReduceSum(r, last)  y = Div(r, s)", lambda x: x),
        ("r = Abs(x)  s = ReduceL1(r, last)  t = Clip(s, tiny)  y = Div(r, t)", lambda x: x),
        ("p = Softmax(x)  q = Mul(p, half)  y = Add(q, step)", lambda x: np.exp(log_softmax(x)) / 2 + 0.004),
        (
            "p = Softmax(x)  t = Transpose(x)  s = MatMul(x, t)  a = Softmax(s)  y = MatMul(a, p)",
            lambda x: np.exp(log_softmax(x @ x.T)) @ np.exp(log_softmax(x)),
        ),
    ],
)
def test_probabilities_without_logits_give_their_logarithm(body, shares):
    with pytest.warns(UserWarning, match="holds probabilities, not logits"):
        compiled = differentiate(parse(model(body)), loss="cross-entropy", wrt="x")
    x = f32([1, 2, 1e-2], [0.5, 1, 1])
    assert_loss(compiled, picked(lambda x: log_softmax(np.log(shares(x)))), x, LABELS)


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
@pytest.mark.parametrize("loss", ["cross-entropy,soft", "bce-with-logits", "kl-div"])
def test_the_loss_on_probabilities_is_finite_at_0_and_1(loss, kind, dtype):
    compiled = compile_model(model("y = Identity(x)", kind), loss=f"{loss},probabilities", wrt="x")
    x, target = np.array([[0, 1, 0], [1, 0, 0]], dtype), np.array([[1, 0, 0], [1, 0, 0]], dtype)
    results = run(compiled, {"x": x, "y_target": target})
    assert 1 < results["loss"] < 30
    assert np.isfinite(results["x_grad"]).all()
    assert results["x_grad"][0, 0] < 0


def test_the_user_can_insist_on_logits():
    compiled = compile_model(model("y = Sigmoid(x)"), loss="cross-entropy,probabilities=false")
    assert_loss(compiled, picked(lambda x: log_softmax(np.exp(log_sigmoid(x)))), X, LABELS)


TURNED = "t = Transpose(x)  p = Softmax<axis=0>(t)  y = Transpose(p)"


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (TURNED, "y"),
        (TURNED, "p"),
        (TURNED, "t"),
        (f"{EXP}  y = Div(e, s)", "e"),
        ("y = local.Probabilities(x)", "y"),
    ],
)
def test_stop_gradient_holds_between_the_logits_and_the_loss(body, name):
    compiled = compile_model(
        model(body), loss="cross-entropy", wrt="x", stop_gradient=name, allow_unused=True
    )
    results = run(compiled, {"x": normal(2, 3), "y_target": LABELS})
    assert_allclose(results["loss"], picked(log_softmax)(normal(2, 3)), rtol=1e-5)
    assert not results["x_grad"].any()


def test_wrt_reaches_a_tensor_that_the_loss_would_skip():
    x = normal(2, 3)
    results = run(compile_model(model(TURNED), loss="nll", wrt=["p*", "x"]), {"x": x, "y_target": LABELS})
    p, chosen = np.exp(log_softmax(x)), np.eye(3)[LABELS]
    assert_allclose(results["p_grad"].T, -chosen / p / 2, rtol=1e-5)
    assert_allclose(results["x_grad"], (p - chosen) / 2, atol=1e-6)


def test_a_number_that_is_trained_is_not_folded_away():
    body = f"{BOTH}  rest = Sub(one, half)  a = Mul(p, half)  b = Mul(q, rest)  y = Add(a, b)"
    x, compiled = normal(2, 3), compile_model(model(body), loss="nll", wrt="half")
    p, q = (np.exp(log_softmax(z))[[0, 1], LABELS] for z in (x, 2 * x))
    results = run(compiled, {"x": x, "y_target": LABELS, "half": f32(0.25).reshape(())})
    assert_allclose(results["half_grad"], np.mean((q - p) / (p / 4 + 3 * q / 4)), rtol=1e-4)


def test_a_supplied_gradient_is_not_skipped():
    doubled = parse(
        "g (float[N, 3] output_0_grad) => (float[N, 3] input_0_grad) { input_0_grad = Neg(output_0_grad) }"
    )
    compiled = compile_model(
        model("y = local.Probabilities(x)"), loss="nll", wrt="x", gradient={"local::Probabilities": doubled}
    )
    results = run(compiled, {"x": normal(2, 3), "y_target": LABELS})
    assert_allclose(results["x_grad"], np.eye(3)[LABELS] / results["y"] / 2, rtol=1e-5)


def test_mse_takes_the_probabilities_themselves():
    results = run(compile_model(model("y = Softmax(x)"), loss="mse"), {"x": X, "y_target": SHARES})
    assert_allclose(results["loss"], np.mean((results["y"] - SHARES) ** 2), rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "loss", "message"),
    [("y = Sigmoid(x)", "cross-entropy", "does not expect"), ("y = Neg(x)", "nll", "log-probabilities")],
)
def test_an_unlikely_pairing_is_reported(body, loss, message):
    with pytest.warns(UserWarning, match=f"{message}|logits before") as caught:
        differentiate(parse(model(body)), loss=loss)
    assert any(message in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=1>(x)",
        "t = Transpose<perm=[0,2,1]>(x)  p = Softmax(t)  y = Transpose<perm=[0,2,1]>(p)",
    ],
)
def test_a_softmax_along_another_axis_is_refused(body):
    with pytest.raises(AutodiffError, match="Add axis=1"):
        compile_model(f"g (float[N, 3, 4] x) => (float[N, 3, 4] y) {{ {body} }}", loss="cross-entropy")


def test_a_reshape_that_regroups_the_entries_keeps_the_softmaxs_own_sums():
    text = "g (float[2, 2, 3] x) => (float[2, 6] y) { p = Softmax(x)  y = Flatten(p) }"
    results = run(compile_model(text, loss="cross-entropy"), {"x": normal(2, 2, 3), "y_target": LABELS})
    assert_allclose(results["loss"], -np.log(results["y"][[0, 1], LABELS] / 2).mean(), rtol=1e-5)


def test_a_softmax_costs_no_second_normalisation():
    compiled = compile_model(model(TURNED), loss="cross-entropy")
    assert count(compiled, "LogSoftmax") == 1
    assert "assumed_logits" not in manifest(compiled)["losses"]["y_target"]
