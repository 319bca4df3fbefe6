"""What a model ends in, and the warning for a class loss on hidden units."""

import warnings

import pytest
from support import LOCAL
from weights import with_weights

from onnx_autodiff import differentiate
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.passes.head.head import HeadKind, describe_head

NORM = "h = LayerNormalization(x, scale)"
FIRST = f"{NORM}  zero = Constant <value = int64 {{0}}> ()  t = Gather <axis = 1> (h, zero)"
WRITTEN_OUT = "s = Mul(x, x)  v = ReduceMean(s)  r = Sqrt(v)  u = Div(x, r)  y = Mul(scale, u)"
# The outputs, the nodes, and what they are.
ENDINGS = {
    "classifier": ("float[N, 3] y", f"{FIRST}  y = Gemm(t, w)", HeadKind(True, "y", 3, is_pooled=True)),
    "tagger": ("float[N, T, 3] y", f"{NORM}  y = MatMul(h, w)", HeadKind(True, "y", 3, per_token=True)),
    "head in a function": (
        "float[N, T, 3] y",
        f"{NORM}  y = local.Linear(h, w)",
        HeadKind(True, "y", 3, per_token=True),
    ),
    "logits by name": (
        "float[N, T, 4] logits",
        f"{NORM}  logits = Neg(h)",
        HeadKind(True, "logits", 4, True),
    ),
    "policy": (
        "float[N, T, 4] y",
        f"{NORM}  d = MatMul(h, square)  y = Tanh(d)",
        HeadKind(True, "y", 4, per_token=True),
    ),
    "norm": ("float[N, T, 4] h", NORM, HeadKind(False, "h", 4, per_token=True)),
    "norm written out": ("float[N, T, 4] y", WRITTEN_OUT, HeadKind(False, "y", 4, per_token=True)),
    "pooler": (
        "float[N, 4] y",
        f"{FIRST}  d = Gemm(t, square)  y = Tanh(d)",
        HeadKind(False, "y", 4, is_pooled=True),
    ),
    "projection": (
        "float[N, 3] sentence_embedding, float[N, T, 4] h",
        f"{FIRST}  sentence_embedding = Gemm(t, w)",
        HeadKind(False, "sentence_embedding", 3, is_pooled=True),
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_head_is_told_from_hidden_units(ending):
    outputs, body, kind = ENDINGS[ending]
    functions = f"{LOCAL} Linear (x, w) => (y) {{ y = MatMul(x, w) }}" * ("local" in body)
    text = f"g (float[N, T, 4] x) => ({outputs}) {{ {body} }} {functions}"
    source = with_weights(text, scale=(4,), w=(4, 3), square=(4, 4))
    model = load_model(source).model
    before = to_proto(model)
    assert describe_head(model) == kind
    assert to_proto(model) == before
    with warnings.catch_warnings(record=True, action="always") as caught:
        differentiate(source, loss=f"cross-entropy,of={kind.output}")
    assert any("--new-head" in str(x.message) for x in caught) != kind.has_head


def test_a_new_head_silences_the_warning_only_for_its_own_result():
    source = with_weights(f"g (float[N, T, 4] x) => (float[N, T, 4] h) {{ {NORM} }}", scale=(4,))
    with warnings.catch_warnings(action="error"):
        differentiate(source, new_head=2, loss="cross-entropy")
    with pytest.warns(UserWarning, match="'h' holds hidden units|Left out") as caught:
        differentiate(source, new_head=2, loss="cross-entropy,of=h,pool=mean")
    assert "hidden units" in str(caught[0].message)
