import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import LOCAL, assert_gradients_match, compile_model, count, f32, gradients, normal, parse, run

CONSTANTS = """
    low = Constant<value_float=-9.0>()  one = Constant<value_ints=[1]>()  two = Constant<value_ints=[2]>()
    unit = Constant<value_float=1.0>()  three = Constant<value_float=3.0>()"""


def model_of(body):
    return parse(f"g (float[N] x) => (float[M] y) {{ {CONSTANTS} {body} }}")


def gradient_of_sum(body, x):
    model = model_of(body)
    y = run(model, {"x": x})["y"]
    assert np.isfinite(y).all()
    return gradients(compile_model(model, wrt="x"), {"x": x}, {"y": np.ones_like(y)})["x"]


@pytest.mark.parametrize(
    "picking",
    [
        "y = Max(a, low)",
        "y = Clip(a, low)",
        "y = Relu(a)",
        "y = ReduceMax(a)",
        "y = Gather(a, one)",
        "y = GatherElements(a, one)",
        "y = Slice(a, one, two)",
        "y, at = TopK(a, one)",
        "rest, y = Split<num_outputs=2>(a)",
        "t = Unsqueeze(a, one)  u = Transpose(t)  v = Gather<axis=1>(u, one)  y = Squeeze(v, one)",
    ],
)
def test_an_entry_that_is_dropped_contributes_zero(picking):
    assert_allclose(
        gradient_of_sum(f"logarithm = Log(x)  a = Add(logarithm, x)  {picking}", f32(0, 2)), [0, 1.5]
    )


# name: (body, x, the gradient of the sum of y)
SATURATED = {
    "a capped exponential": ("a = Exp(x)  high = Neg(low)  y = Min(a, high)", [200, 0], [0, 1]),
    "Mish": (
        "e = Exp(x)  s = Add(e, unit)  l = Log(s)  t = Tanh(l)  y = Mul(x, t)", [-200, 0, 200], [0, 0.6, 1]
    ),
    "a sigmoid with a slope": (
        "k = Mul(x, low)  e = Exp(k)  d = Add(unit, e)  y = Div(three, d)", [-50, 0, 50], [0, 6.75, 0]
    ),
    "Swish": ("n = Neg(x)  e = Exp(n)  d = Add(unit, e)  y = Div(x, d)", [-200, 0, 200], [0, 0.5, 1]),
    "a cube as a power": ("c = Pow(x, three)  y = Tanh(c)", [-1e30, 1e30], [0, 0]),
    "a cubic as a product": (
        "a = Mul(x, three)  b = Mul(a, x)  c = Add(b, unit)  d = Mul(x, c)  y = Tanh(d)", [0, 1e30], [1, 0]
    ),
    "a root before a zero factor": (
        "r = Sqrt(x)  m = Constant<value_floats=[0.0, 1.0]>()  y = Mul(r, m)", [0, 4], [0, 0.25]
    ),
    "a root before a row of zeros": (
        "r = Sqrt(x)  m = Constant<value=float[2, 1] {0, 2}>()  y = MatMul(r, m)", [0, 4], [0, 0.5]
    ),
    "a NaN on its way to a slice": (
        "r = Sqrt(x)  s = Sin(r)  p = Mul(s, s)  y = Slice(p, one, two)", [-1, 4], [0, np.sin(4) / 4]
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SATURATED)
def test_a_zero_gradient_outweighs_an_infinite_slope(name):
    body, x, want = SATURATED[name]
    assert_allclose(gradient_of_sum(body, f32(*x)), want, atol=1e-6)


def test_an_overflow_in_a_function_that_is_saturated_outside():
    text = "g (float[N] x) => (float[N] y) { e = local.Grow(x)  y = Atan(e) }"
    model = compile_model(f"{text} {LOCAL} Grow (a) => (b) {{ b = Exp(a) }}")
    assert_allclose(gradients(model, {"x": f32(0, 200)}, {"y": f32(1, 1)})["x"], [0.5, 0])


def test_a_gradient_that_is_truly_infinite_or_undefined_stays_so():
    assert_allclose(gradient_of_sum("y = Sqrt(x)", f32(0, 4)), [np.inf, 0.25])
    assert_allclose(gradient_of_sum("s = Mul(x, x)  d = Sub(unit, s)  y = Sqrt(d)", f32(1)), [-np.inf])
    found = gradients(compile_model(model_of("y = Sqrt(x)")), {"x": f32(-1, 4)}, {"y": f32(1, np.nan)})
    assert np.isnan(found["x"]).all()


def test_a_seed_that_happens_to_be_zero_keeps_its_second_derivative():
    first = compile_model(model_of("a = Log(x)  y = Gather(a, one)"))
    second = compile_model(first, wrt=["x", "y_grad"], of="x_grad")
    assert_gradients_match(first, second, {"x": f32(1, 2), "y_grad": f32(0)})


@pytest.mark.parametrize(
    "body",
    [
        "a = Sin(x)  y = Relu(a)",
        "a = Exp(x)  y = Mul(a, x)",
        "s = Mul(x, x)  n = Neg(s)  e = Exp(n)  y = Tanh(e)",
        "s = Shape(x)  n = Cast<to=1>(s)  r = Sqrt(n)  d = Div(x, r)  y = Tanh(d)",
    ],
)
def test_nothing_is_guarded_where_nothing_can_be_hidden(body):
    assert count(compile_model(model_of(body)), "Where") == 0


def attention_block(number, source):
    return f"""t{number} = Transpose<perm=[0, 2, 1]>({source})  s{number} = MatMul({source}, t{number})
        m{number} = Add(s{number}, mask)  p{number} = Softmax(m{number})
        c{number} = MatMul(p{number}, {source})  o{number} = MatMul(c{number}, w)
        r{number} = Add(o{number}, {source})  n{number} = LayerNormalization(r{number}, gain)
        h{number} = Tanh(n{number})"""


def attending(ending, blocks=1):
    body = " ".join(attention_block(i + 1, f"h{i}") for i in range(blocks))
    return parse(
        f"""g (float[N, 3, 4] h0, float[4, 4] w, float[4] gain, float[3, 3] mask) => (float[N, T, 4] y)
        <int64[1] one = {{1}}, int64[1] end = {{3}}, int64[2] at = {{1, 2}}, float zero = {{0}},
        bool[3, 1] kept = {{0, 1, 1}}> {{ {body}  last = MatMul(h{blocks}, w)  y = {ending} }}"""
    )


@pytest.mark.parametrize(
    "ending", ["Slice(last, one, end, one)", "Gather<axis=1>(last, at)", "Where(kept, last, zero)"]
)
def test_a_dropped_query_that_sees_no_key(ending):
    """The gradients are those of a mask that lets it see one."""
    model = compile_model(attending(ending), wrt=["h0", "w", "gain"])
    feeds = {"h0": normal(2, 3, 4), "w": normal(4, 4), "gain": normal(4)}
    mask = f32([-np.inf, -np.inf, -np.inf], [-np.inf, 0, -np.inf], [-np.inf, 0, 0])
    seeds = {"y": normal(2, 3 if "Where" in ending else 2, 4)}
    found = gradients(model, feeds | {"mask": mask}, seeds)
    mask[0, 0] = 0
    for name, want in gradients(model, feeds | {"mask": mask}, seeds).items():
        assert np.isfinite(want).all()
        assert_allclose(found[name], want, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "body",
    [
        "p = Softmax(m)  y = Pad(p, crop)",
        "p = Softmax(m)  y = ScatterND(p, first, zeros)",
        "e = Exp(m)  s = ReduceSum(e, one)  p = Div(e, s)  c = MatMul(p, w)  y = Gather(c, one)",
        """t = ReduceMax(m, one)  d = Sub(m, t)  e = Exp(d)  s = ReduceSum(e, one)  p = Div(e, s)
        c = MatMul(p, w)  y = Gather(c, one)""",
    ],
)
def test_other_ways_to_write_and_drop_a_masked_row(body):
    model = compile_model(
        f"""g (float[2, 2] x, float[2, 2] w, float[2, 2] mask) => (float[N, 2] y)
        <int64[1] one = {{1}}, int64[4] crop = {{-1, 0, 0, 0}}, int64[1, 1] first = {{0}},
        float[1, 2] zeros = {{0, 0}}> {{ a = MatMul(x, w)  m = Add(a, mask)  {body} }}""",
        wrt="w",
    )
    feeds = {"x": normal(2, 2), "w": normal(2, 2, seed=1)}
    seeds = {"y": normal(2 if "Scatter" in body else 1, 2, seed=2)}
    found, want = (gradients(model, feeds | {"mask": f32([m, m], [0, 0])}, seeds)["w"] for m in (-np.inf, 0))
    assert_allclose(found, want, atol=1e-6, equal_nan=False)


def test_a_relu_hides_no_masked_row():
    assert count(compile_model(attending("Relu(last)"), wrt=["h0", "w"]), "IsNaN") == 0


@pytest.mark.parametrize(("logarithm", "is_guarded"), [(2, False), (100, True)])
def test_the_decay_of_a_state_space_model_is_guarded_only_if_its_rate_overflows(logarithm, is_guarded):
    model = compile_model(
        f"""g (float[N] x) => (float[N] y) <float[1] w = {{{logarithm}}}, float far = {{20}}> {{
        e = Exp(w)  rate = Neg(e)  soft = Softplus(x)  is_far = Greater(x, far)  step = Where(is_far, x, soft)
        exponent = Mul(rate, step)  decay = Exp(exponent)  y = Tanh(decay) }}""",
        wrt="w",
    )
    assert bool(count(model, "IsNaN")) == is_guarded
    assert np.isfinite(gradients(model, {"x": f32(1, 30)}, {"y": f32(1, 1)})["w"]).all()


def test_only_the_last_attention_block_pays_for_masked_rows():
    guards = [
        count(compile_model(attending(ending, blocks), wrt=["h0", "w"]), "IsNaN")
        for ending, blocks in [("Identity(last)", 1), *(("Gather<axis=1>(last, at)", n) for n in (1, 3))]
    ]
    assert guards[0] == 0 < guards[1] == guards[2]
