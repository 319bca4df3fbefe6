import numpy as np
import pytest
from support import assert_gradients_match, compile_model, normal, parse

# The Sum keeps the optimizer from moving the source's own Transpose, and is no node in the backward graph.
CROP = """g (float[3, 3, 3] x, float[3, 3, 3] a, float[3, 3, 3] b {port}) => (float[A, B, C] y) {{
    {constant}  axes = Constant<value_ints={axes}>()
    t = Transpose<perm=[0, 2, 1]>(x)  s = Sum(t, a, b)
    cropped = Pad(s, pads, "", axes)  y = Transpose<perm=[0, 2, 1]>(cropped) }}"""


@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(("pads", "axes"), [([0, -1], [-1]), ([-1, 0, 0, 1, 0, 0], [2, 0, 1])])
def test_a_pad_between_transposes_keeps_to_its_axes(pads, axes, is_fed):
    port = f", int64[{len(pads)}] pads" * is_fed
    constant = "" if is_fed else f"pads = Constant<value_ints={pads}>()"
    source = parse(CROP.format(port=port, constant=constant, axes=axes))
    feeds = {name: normal(3, 3, 3, seed=i) for i, name in enumerate("xab")} | {"pads": np.array(pads)}
    assert_gradients_match(source, compile_model(source, wrt="x"), feeds)
