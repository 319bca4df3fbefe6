"""The gradients of MoE and QMoE are those of onnxruntime's kernels."""

import numpy as np
import pytest
from releases import needs_recent
from sampling import Fixed, Sample, positive, spread
from support import assert_gradients_match, compile_model, f32, gradients, nodes, normal, run

MS = "com.microsoft"
SWIGLU = 'activation_type="swiglu", swiglu_fusion=1'
# No token chooses the second expert.
LOGITS = f32([1, -3, 0.5, 0], [0, -3, 1, 0.5], [0.5, -3, 0, 1])


def floats(attributes, width=3, w1=(4, 3, 2), logits=LOGITS):
    return Sample(
        f"y = {MS}.MoE<{attributes}>(x, logits, w1, b1, w2, b2)",
        x=(3, 2),
        logits=logits,
        w1=w1,
        b1=(4, width),
        w2=(4, 2, 3),
        b2=(4, 2),
    )


def codes(*shape):
    return Fixed(np.random.default_rng(shape).integers(0, 256, shape).astype(np.uint8), always=True)


def integers(attributes="", bits=4, blocks=(), extra="", **more):
    """Experts from 64 features to 32, and back."""
    scales = [positive(4, 64, *blocks[:1]), positive(4, 64, *blocks[1:], seed=1)]
    return Sample(
        f"""y = {MS}.QMoE<k=2, {SWIGLU}, expert_weight_bits={bits}{attributes}>
        (x, logits, w1, s1, b1, w2, s2, b2{extra})""",
        x=(3, 64),
        logits=more.pop("logits", LOGITS),
        w1=codes(4, 64, 8 * bits),
        w2=codes(4, 64, 4 * bits),
        **{f"s{i}": Fixed(scale / 2 ** (bits + 2), always=True) for i, scale in enumerate(scales, 1)},
        **dict.fromkeys(["b1", "b2"], Fixed(spread(4, 64), always=True)),
        **more,
    )


ZEROS, MIXING = ', "", "", "", z1, z2', ', "", "", "", "", "", "", m'
BLOCKS = {"attributes": ", block_size=16", "blocks": (4, 2)}
CASES = {
    **{name: floats(f'k=2, activation_type="{name}"') for name in ("relu", "gelu", "silu", "identity")},
    "one expert": floats('k=1, activation_type="silu"'),
    "a clipped SwiGLU": floats(
        f"k=2, {SWIGLU}, swiglu_limit=1.0, activation_alpha=1.7, activation_beta=1.0", 6, (4, 6, 2)
    ),
    "a tie": floats('k=2, activation_type="silu"', logits=Fixed(0 * LOGITS)),
    "rows": integers(),
    "rows with zero points": integers(extra=ZEROS, z1=codes(4, 32), z2=codes(4, 32)),
    "blocks with zero points": integers(**BLOCKS, extra=ZEROS, z1=codes(4, 64, 2), z2=codes(4, 64, 1)),
    "two bits": integers(**BLOCKS, bits=2),
    "eight bits": integers(bits=8),
    "a quantized tie": integers(logits=Fixed(0 * LOGITS)),
    "gates of their own": integers(extra=MIXING, m=(3, 4), logits=Fixed(LOGITS)),
    "gates of their own, normalised": integers(
        ", normalize_routing_weights=1", extra=MIXING, m=positive(3, 4), logits=Fixed(LOGITS)
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_kernel(name):
    if "QMoE" in CASES[name].body:
        needs_recent("QMoE")
    case = CASES[name]
    source = case.model(dynamic=False)
    assert_gradients_match(source, compile_model(source, wrt=case.wrt), case.values, case.step, directions=1)


def test_weights_with_the_shape_of_their_transpose():
    case = Sample(
        f'y = {MS}.MoE<k=2, activation_type="silu">(x, logits, w1, "", w2)',
        x=(3, 2),
        logits=LOGITS,
        w1=(4, 2, 3),
        w2=(4, 3, 2),
    )
    source = case.model(dynamic=False)
    assert_gradients_match(source, compile_model(source, wrt=case.wrt), case.values, case.step, directions=1)


def test_rounded_activations_get_the_gradient_of_unrounded_ones():
    exact, rounding = (
        integers(f", block_size=32, accuracy_level={level}", blocks=(2, 1)) for level in (1, 4)
    )
    seeds = {"y": normal(3, 64)}
    want, found = (
        gradients(compile_model(case.model(dynamic=False), wrt="x"), case.values, seeds)["x"]
        for case in (exact, rounding)
    )
    np.testing.assert_array_equal(found, want)
    outputs = [run(case.model(dynamic=False), case.values)["y"] for case in (exact, rounding)]
    assert np.linalg.norm(outputs[1] - outputs[0]) < 0.03 * np.linalg.norm(outputs[0])


def test_experts_are_unpacked_one_at_a_time_and_never_taped():
    compiled = compile_model(integers().model(dynamic=False), wrt="x")
    (loop,) = (node for node in nodes(compiled) if node.op_type == "Loop")
    # The tokens' gradient, and the gates'.
    assert len(loop.output) <= 2
    readers = {node.op_type for node in compiled.graph.node if {"w1", "w2"} & set(node.input)}
    assert readers == {"QMoE"}
