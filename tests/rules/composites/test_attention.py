import numpy as np
import pytest
from support import assert_gradients_match, compile_model, gradients, normal, parse, served_nodes


@pytest.mark.parametrize("axis", [2, -1, 1])
@pytest.mark.parametrize("weights", ["Identity(raw)", "Where(bad, zero, raw)"])
def test_attention_over_the_last_axis_is_differentiated_as_one_operator(weights, axis):
    source = parse(
        f"""g (float[N, 3, 4] q, float[N, 4, 2] v) => (float[N, 3, 2] y) <float zero = {{0}}>
        {{ raw = Softmax<axis={axis}>(q)  bad = IsNaN(raw)  p = {weights}  [end] y = MatMul(p, v) }}"""
    )
    compiled = compile_model(source)
    assert (served_nodes(compiled) == {"end"}) == (axis != 1)
    assert_gradients_match(source, compiled, {"q": normal(2, 3, 4), "v": normal(2, 4, 2)})


def test_a_fully_masked_row_gives_zeros():
    compiled = compile_model(
        """g (float[N, 4] x) => (float[N, 4] y) <float zero = {0}>
        { p = Softmax(x)  bad = IsNaN(p)  y = Where(bad, zero, p) }""",
        wrt="x",
    )
    x = np.stack([normal(4), np.full(4, -np.inf, np.float32)])
    found = gradients(compiled, {"x": x}, {"y": normal(2, 4)})["x"]
    assert found[0].all()
    assert not found[1].any()
