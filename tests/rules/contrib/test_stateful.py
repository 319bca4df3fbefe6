"""The layers of hybrid and multimodal language models, against onnxruntime's kernels."""

import numpy as np
import pytest
from sampling import Sample, positive, spread
from support import assert_gradients_match, compile_model

MS = "com.microsoft"


def linear(rule, queries, keys, heads, extra="", more="", **inputs):
    """Heads have keys of 2 features and values of 3."""
    return Sample(
        f"""y, y1 = {MS}.LinearAttention<update_rule="{rule}", q_num_heads={queries},
        kv_num_heads={heads}{more}>(q, k, v{extra})""",
        q=(2, 3, 2 * queries),
        k=spread(2, 3, 2 * keys) / 2,
        v=(2, 3, 3 * heads),
        **inputs,
    )


def turned(attributes, x):
    positions = np.random.default_rng(0).integers(0, 5, (3, 2, 3))
    return Sample(
        f"y = {MS}.MRotaryEmbedding<{attributes}>(x, at, c, s)", x=x, at=positions, c=(5, 6), s=(5, 6)
    )


CASES = {
    "a short input without a past": Sample(
        f"y, y1 = {MS}.CausalConvWithState(x, w)", x=(2, 2, 1), w=(2, 1, 4)
    ),
    "dilated, with channels last": Sample(
        f"y, y1 = {MS}.CausalConvWithState<dilation=2, channels_last=1>(x, w, b, past)",
        x=(2, 3, 2, 2),
        w=(4, 1, 2),
        b=(4,),
        past=(2, 2, 2, 2),
    ),
    "queries that share a state": linear("linear", 4, 2, 2, more=", scale=0.3"),
    "a decay for each feature": linear("gated", 2, 2, 2, ', "", g', g=-positive(2, 3, 4)),
    "one rate, and shared keys": linear("delta", 2, 2, 4, ', "", "", r', r=positive(2, 3, 1) / 2),
    "shared queries alone": linear("linear", 2, 4, 4),
    "a sigmoid gate": Sample(
        f'y = {MS}.GatedRMSNorm<activation="sigmoid", epsilon=0.1>(x, g, z)', x=(1, 2, 4), g=(2,), z=(1, 2, 4)
    ),
    "a norm at its epsilon": Sample(
        f"y = {MS}.GatedRMSNorm(x, g, z)", step=1e-4, x=spread(1, 4) / 300, g=(4,), z=(1, 4)
    ),
    "sections": turned("num_heads=2, mrope_section=[1, 3, 2], interleaved=1, scale=0.5", (2, 3, 24)),
    "sections in turn": turned("mrope_section=[2, 3, 1], mrope_layout=1", (2, 2, 3, 12)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_kernel(name):
    case = CASES[name]
    source = case.model(dynamic=False)
    assert_gradients_match(source, compile_model(source, wrt=case.wrt), case.values, case.step, directions=1)
