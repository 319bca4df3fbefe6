import pytest
from numpy.testing import assert_allclose
from support import assert_gradients_match, compile_model, count, f32, gradients, parse

CONSTANTS = """
    low = Constant<value_float=-9.0>()  one = Constant<value_ints=[1]>()  two = Constant<value_ints=[2]>()"""


def model_of(body):
    return parse(f"g (float[N] x) => (float[M] y) {{ {CONSTANTS} {body} }}")


@pytest.mark.parametrize(
    ("picking", "size"),
    [
        ("y = Max(a, low)", 2),
        ("y = Clip(a, low)", 2),
        ("y = Relu(a)", 2),
        ("y = ReduceMax(a)", 1),
        ("y = Gather(a, one)", 1),
        ("y = GatherElements(a, one)", 1),
        ("y = Slice(a, one, two)", 1),
        ("y, at = TopK(a, one)", 1),
        ("rest, y = Split<num_outputs=2>(a)", 1),
    ],
)
def test_an_entry_that_is_dropped_contributes_zero(picking, size):
    model = compile_model(model_of(f"logarithm = Log(x)  a = Add(logarithm, x)  {picking}"))
    assert_allclose(gradients(model, {"x": f32(0, 2)}, {"y": f32(*[1] * size)})["x"], [0, 1.5])


def test_an_exponential_that_is_capped_after_it_overflows():
    model = compile_model(model_of("a = Exp(x)  high = Neg(low)  y = Min(a, high)"))
    assert_allclose(gradients(model, {"x": f32(200, 0)}, {"y": f32(1, 1)})["x"], [0, 1])


def test_a_seed_that_happens_to_be_zero_keeps_its_second_derivative():
    first = compile_model(model_of("a = Log(x)  y = Gather(a, one)"))
    second = compile_model(first, wrt=["x", "y_grad"], of="x_grad")
    assert_gradients_match(first, second, {"x": f32(1, 2), "y_grad": f32(0)})


def test_nothing_is_guarded_without_a_steep_operator():
    assert count(compile_model(model_of("a = Sin(x)  y = Relu(a)")), "Where") == 0
