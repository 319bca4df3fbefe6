import pytest
from numpy.testing import assert_allclose
from support import LOCAL, compile_model, count, f32, gradients

FUNCTIONS = f"""
    {LOCAL} Root (a) => (b) {{ b = Sqrt(a) }}
    {LOCAL} Outer (a) => (b) {{ b = local.Root(a) }}
    {LOCAL} Choose (c, a, b) => (d) {{ d = Where(c, a, b) }}
    {LOCAL} Safe (c, a) => (d) {{ b = Sqrt(a)  d = Where(c, b, a) }}"""


@pytest.mark.parametrize(
    "body",
    [
        "r = local.Root(x)  y = Where(ok, r, x)",
        "r = Sqrt(x)  y = local.Choose(ok, r, x)",
        "r = local.Outer(x)  same = Dropout(r)  y = local.Choose(ok, same, x)",
        "y = local.Safe(ok, x)",
    ],
)
def test_an_unselected_branch_contributes_zero_across_calls(body):
    guard = "zero = Constant<value_float=0.0>()  ok = Greater(x, zero)"
    model = compile_model(f"g (float[3] x) => (float[3] y) {{ {guard}  {body} }} {FUNCTIONS}")
    assert_allclose(gradients(model, {"x": f32(-1, 0, 4)}, {"y": f32(1, 1, 1)})["x"], [1, 1, 0.25])
    assert count(model, "Safe") == ("Safe" in body)
