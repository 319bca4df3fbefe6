from support import LOCAL, assert_gradients_match, compile_model, count, normal, parse


def test_calls_that_differ_in_a_constant_share_one_backward_function():
    source = parse(f"""
        g (float[2] x) => (float[2] y) {{
            a = local.Wave<k=0.5>(x)  b = local.Wave(a)  y = local.Wave<k=3.0>(b) }}
        {LOCAL} Wave <k: float = 2.0> (a) => (c) {{
            factor = Constant<value_float: float = @k>()  b = Mul(a, factor)  c = Sin(b) }}""")
    model = compile_model(source)
    assert (count(model, "Wave"), count(model, "Cos")) == (3, 1)
    assert_gradients_match(source, model, {"x": normal(2)})
