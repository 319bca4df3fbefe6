"""GroupQueryAttention with a sliding cache, against onnxruntime's kernel."""

import numpy as np
import pytest
from sampling import Sample
from support import assert_gradients_match, compile_model, gradients, normal, run

WINDOW = 3


def sliding(lengths, tokens, capacity):
    """`lengths` count each example's tokens, old and new."""
    batch = len(lengths)
    return Sample(
        f"""y, y1, y2 = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1,
        sliding_window_cache=1, local_window_size={WINDOW}>(q, k, v, pk, pv, last, longest, c, s)""",
        q=(batch, tokens, 32),
        **dict.fromkeys("kv", (batch, tokens, 16)),
        **dict.fromkeys(["pk", "pv"], (batch, 1, capacity, 16)),
        last=np.int32(lengths) - 1,
        longest=np.int32(max(lengths)),
        **dict.fromkeys("cs", (16, 8)),
    )


@pytest.mark.parametrize(
    ("lengths", "tokens", "capacity", "kept"),
    [([6, 6], 6, 3, [3, 3]), ([9, 4, 8], 1, 5, [3, 4, 5]), ([13], 6, 4, [3])],
    ids=["prompts", "decoding", "a later prompt"],
)
def test_matches_the_kernel(lengths, tokens, capacity, kept):
    case = sliding(lengths, tokens, capacity)
    source = case.model(dynamic=True)
    compiled = compile_model(source, wrt=case.wrt, of="y")
    seeded = assert_gradients_match(source, compiled, case.values, case.step, directions=1)
    found, want = run(compiled, seeded), run(source, case.values)
    for example, count in enumerate(kept):
        for name in "y1", "y2":
            assert found[name].shape == want[name].shape
            np.testing.assert_allclose(
                found[name][example, :, :count], want[name][example, :, :count], atol=1e-6
            )


def test_padded_prompts_without_a_buffer_train_as_with_a_plain_cache():
    """Training feeds these, although the kernel takes neither."""
    case = sliding([5, 5], 5, WINDOW)
    source, plain = case.model(dynamic=True), case.model(dynamic=True)
    next(x for x in plain.graph.node[0].attribute if x.name == "sliding_window_cache").i = 0
    feeds = case.values | dict.fromkeys(["pk", "pv"], normal(2, 1, 0, 16)) | {"last": np.int32([4, 1])}
    found, want = (
        gradients(compile_model(model, wrt="k", of="y"), feeds, {"y": normal(2, 5, 32)})["k"]
        for model in (source, plain)
    )
    np.testing.assert_allclose(found, want, atol=1e-6)
