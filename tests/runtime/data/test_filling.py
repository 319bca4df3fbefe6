import numpy as np
import onnx_ir as ir
import pytest
from support import parse

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.data.filling import Filler

IDS, MASK = np.array([[5, 6, 7], [0, 8, 9]]), np.array([[1, 1, 1], [0, 1, 1]])


def filled(inputs, *constants, head_size=None):
    text = f"g (int64[b, t] input_ids, int64[b, n] attention_mask, {inputs}) => (int64[b, t] input_ids) {{}}"
    ports = {x.name: x for x in ir.from_proto(parse(text)).graph.inputs}
    batch = {"input_ids": IDS, "attention_mask": MASK}
    return Filler(ports, batch, constants, head_size).completed(batch, 2)


def test_positions_count_from_the_first_real_token():
    batch = filled("int32[b, t] position_ids, int64[b, t] token_type_ids, bool[1] use_cache_branch")
    assert (batch["position_ids"].tolist(), batch["position_ids"].dtype) == ([[0, 1, 2], [0, 0, 1]], np.int32)
    assert (batch["token_type_ids"].tolist(), batch["use_cache_branch"].tolist()) == ([[0] * 3] * 2, [False])


@pytest.mark.parametrize(
    ("declared", "shape"),
    [
        ("b, 4, past_sequence_length, 16", (2, 4, 0, 16)),
        ("b, 4, past_sequence_length, kv_cache_dim", (2, 4, 0, 64)),
        ("2, b, 4, past_seq_len, 16", (2, 2, 4, 0, 16)),
        ("?, 4, ?, 16", (2, 4, 0, 16)),
        ("1, 4, past_length, 16", (1, 4, 0, 16)),
        ("b, 32, 3", (2, 32, 3)),
    ],
)
def test_a_cache_starts_empty(declared, shape):
    assert filled(f"float16[{declared}] past_0", head_size=64)["past_0"].shape == shape


def test_what_does_not_follow_is_left_alone():
    assert (
        len(filled("float[b, 4, past_length, width] past_0, int64[b, t] decoder_input_ids, float[b] pasta"))
        == 2
    )


def test_constants_take_their_input_s_shape_and_type():
    batch = filled(
        "int64[b] speaker, float[k] scales, bool fast", "speaker=3", "scales=[0.5, 1]", "fast=True"
    )
    assert [batch[name].tolist() for name in ("speaker", "scales", "fast")] == [[3, 3], [0.5, 1], True]


@pytest.mark.parametrize(
    ("constant", "message"),
    [
        ("speakr=3", "Did you mean 'speaker'"),
        ("speaker=0.5", "does not fit its int64"),
        ("speaker=three", "--set takes INPUT=VALUE"),
        ("speaker=[1, 2, 3]", r"the shape \[3\]"),
        ("input_ids=1", "which the data feeds"),
    ],
)
def test_bad_constants(constant, message):
    with pytest.raises(AutodiffError, match=message):
        filled("int64[b] speaker", constant)
