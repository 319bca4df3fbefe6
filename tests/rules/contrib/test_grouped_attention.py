"""GroupQueryAttention's rarer inputs and attributes. test_fused.py has the usual ones."""

import numpy as np
import pytest
from sampling import Fixed, Sample
from support import assert_gradients_match, compile_model, gradients, normal, parse

from onnx_autodiff import AutodiffError

OPERATOR = "com.microsoft.GroupQueryAttention"
INPUTS = "q k v pk pv last total cos sin at bias sinks k_scale v_scale q_norm k_norm fresh"
TABLES = {"cos": (6, 8), "sin": (6, 8)}


def node(given, attributes="", outputs="y, y1, y2"):
    listed = ", ".join(name if name in given else '""' for name in INPUTS.split())
    return f"{outputs} = {OPERATOR}<num_heads=2, kv_num_heads=1{attributes}>({listed})"


def case(attributes, last, total, tokens=3, keys=None, past=0, outputs="y, y1, y2", **inputs):
    """`last` has the position of each example's last token."""
    batch = len(last)
    new = (batch, tokens, 16) if keys is None else Fixed(normal(batch, keys, 16))
    inputs = {"q": (batch, tokens, 32), "k": new, "v": new} | inputs
    inputs |= dict.fromkeys(["pk", "pv"] if past else [], (batch, 1, past, 16))
    inputs |= {"last": np.int32(last), "total": np.int32(total)}
    return Sample(node(inputs, attributes, outputs), **inputs)


def chunks(*arguments, **inputs):
    """Only the first two tokens are compared, since the kernel leaves the rows of padding unwritten."""
    sample = case(*arguments, outputs="rows, y1, y2", first=[0, 1], **inputs)
    sample.body += "  y = Gather<axis=1>(rows, first)"
    return sample


def left_padding(fill):
    return Fixed(np.tile(np.float32([fill, 0.5, 0]), (1, 1, 3, 1)))


CASES = {
    "a shared cache, turned": case(", do_rotary=1", [4], 5, keys=0, past=5, **TABLES),
    "a shared cache for a padded prompt": case(", do_rotary=1", [2, 1], 3, keys=0, past=4, **TABLES),
    "a shared cache and positions": case(
        ", do_rotary=1", [3, 2], 4, tokens=1, keys=0, past=4, at=[[5], [1]], **TABLES
    ),
    "padding of minus infinity": case("", [2], 3, bias=left_padding(-np.inf)),
    "padding of the lowest float": case("", [2], 3, bias=left_padding(np.finfo("f").min)),
    "padding and sinks": case("", [2], 3, bias=left_padding(-np.inf), sinks=(2,)),
    "a bias that is trained": case(", local_window_size=2", [2], 3, bias=(1, 2, 3, 3)),
    "padded chunks": chunks(", do_rotary=1", [3, 2, 1], 6, past=6, fresh=np.int32([2, 3, 2]), **TABLES),
    "padded chunks and positions": chunks(
        ", do_rotary=1, local_window_size=2", [1], 3, past=4, fresh=np.int32([2]), at=[[4, 1, 0]], **TABLES
    ),
    "scores": case(", qk_output=1, softcap=0.8", [2], 3, past=4, outputs="y, y1, y2, y3", bias=(1, 1, 3, 3)),
    "weights": case(", qk_output=2, smooth_softmax=1", [4], 5, past=2, outputs="y, y1, y2, y3"),
    "scales of a plain cache": case("", [2], 3, k_scale=Fixed([2.0]), v_scale=Fixed([3.0])),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_kernel(name):
    sample = CASES[name]
    source = sample.model(dynamic="shared" in name)
    assert_gradients_match(source, compile_model(source, wrt=sample.wrt), sample.values, directions=1)


def test_padding_gives_finite_gradients_in_half_precision():
    source = parse(f"""g (float16[1, 3, 32] q, float16[1, 3, 16] k, float16[1, 3, 16] v,
        float16[1, 1, 3, 3] bias) => (float16[1, 3, 32] y) <int32[1] last = {{2}}, int32 total = {{3}}> {{
        {node(["q", "k", "v", "last", "total", "bias"])} }}""")
    values = CASES["padding of minus infinity"].values
    feeds = {name: values[name].astype(np.float16) for name in ("q", "k", "v", "bias")}
    found = gradients(compile_model(source), feeds, {"y": feeds["q"]})
    assert all(np.isfinite(x).all() and x.any() for x in found.values())


def test_norms_are_those_of_each_head_before_the_rotation():
    """The CPU has no kernel for them, so the reference is the pattern that they were fused from."""
    inputs = {"q_norm": (16,), "k_norm": (16,), **TABLES}
    fused = case(", do_rotary=1, qk_norm_epsilon=0.3, k_norm_epsilon=0.1", [2], 3, **inputs)
    steps = [
        f"""{x}1 = Reshape({x}, by_head)
        {x}2 = SimplifiedLayerNormalization<epsilon={epsilon}>({x}1, {x}_norm)
        {x}3 = Reshape({x}2, merged)"""
        for x, epsilon in (("q", 0.3), ("k", 0.1))
    ]
    attention = node(["q", "k", "v", "last", "total", "cos", "sin"], ", do_rotary=1")
    attention = attention.replace("(q, k,", "(q3, k3,")
    apart = Sample(" ".join([*steps, attention]), by_head=[0, 0, -1, 16], merged=[0, 0, -1], **fused.values)
    reference, source = apart.model(dynamic=False), apart.model(dynamic=False)
    del source.graph.node[:]
    source.graph.node.extend(parse(f"g () => () {{ {fused.body} }}").graph.node)
    compiled = compile_model(source, wrt=fused.wrt)
    assert_gradients_match(reference, compiled, fused.values, directions=1)


@pytest.mark.parametrize(
    ("attributes", "extra", "message"),
    [
        (", sliding_window_cache=1", [], "sliding_window_cache"),
        (', v_quant_type="PER_TENSOR"', [], "v_quant_type"),
        (", kv_cache_bit_width=8", [], "kv_cache_bit_width"),
        ("", ["q_norm"], "k_norm_weight"),
    ],
)
def test_refusals_name_their_cause(attributes, extra, message):
    source = parse(f"""g (float[1, 3, 64] q, float[16] q_norm, int32[1] last, int32 total)
        => (float[1, 3, 32] y) {{ {node(["q", "last", "total", *extra], attributes)} }}""")
    with pytest.raises(AutodiffError, match=message):
        compile_model(source, wrt="q")
