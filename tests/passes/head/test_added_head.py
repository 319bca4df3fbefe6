import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_model, manifest, names, normal, run
from weights import export, random_state, stored, with_weights

from onnx_autodiff import AutodiffError

IDS = np.arange(12).reshape(3, 4) % 7
# Padding on the right, on the left, and none.
MASK = np.array([[1, 1, 0, 0], [0, 1, 1, 1], [1, 1, 1, 1]])
TEXT = {"ids": IDS, "attention_mask": MASK}
INPUTS = "int64[N, T] ids, int64[N, T] attention_mask"
POOLED = {"mean": lambda x: x.mean(0), "first": lambda x: x[0], "last": lambda x: x[-1]}


def encoder(opset=18, kind="float", inputs=INPUTS):
    dtype = np.float16 if kind == "float16" else np.float32
    return with_weights(
        f"""g ({inputs}) => ({kind}[N, T, 5] last_hidden_state, {kind}[N, 5] pooler_output) {{
        e = Gather(table, ids)  m = MatMul(e, w)  last_hidden_state = Add(m, e)
        zero = Constant <value = int64 {{0}}> ()  token = Gather <axis = 1> (last_hidden_state, zero)
        dense = Gemm(token, pooler)  pooler_output = Tanh(dense) }}""",
        opset,
        table=normal(7, 5).astype(dtype),
        w=normal(5, 5).astype(dtype),
        pooler=normal(5, 5, seed=1).astype(dtype),
    )


def tuned_like_the_step(source, feeds, tolerance=1e-5, **keywords):
    """Returns the tuned model, after comparing its logits with the training model's."""
    train = compile_model(source, loss="cross-entropy", **keywords)
    state = random_state(train)
    tuned = export(source, state, **keywords)
    logits = run(tuned, feeds)["logits"]
    wanted = run(train, feeds | state | {"logits_target": np.zeros(len(logits), np.int64)})
    assert_allclose(logits, wanted["logits"], rtol=tolerance, atol=tolerance)
    assert all(wanted[name].any() for name in manifest(train)["gradients"].values())
    assert (tuned.graph.input, tuned.opset_import) == (source.graph.input, source.opset_import)
    assert tuned.graph.output[0].name == train.graph.output[0].name == "logits"
    return tuned


def linear(tuned, vectors):
    return np.array(vectors) @ stored(tuned)["classifier.weight"].T + stored(tuned)["classifier.bias"]


def pooled(tokens, pool, mask=MASK):
    return [POOLED[pool](x[kept > 0].astype(float)) for x, kept in zip(tokens, mask, strict=True)]


@pytest.mark.parametrize(
    ("pool", "opset", "kind"),
    [(None, 11, "float"), ("first", 13, "float16"), ("last", 11, "float"), ("mean", 21, "float16")],
)
def test_an_encoder_gets_masked_pooling_and_a_linear_layer(pool, opset, kind):
    source, tolerance = encoder(opset, kind), 2e-2 if kind == "float16" else 1e-5
    tuned = tuned_like_the_step(source, TEXT, tolerance, new_head=f"2,pool={pool}" if pool else 2)
    assert tuned.graph.output[1:] == source.graph.output[:]
    assert [x.dim_param or x.dim_value for x in tuned.graph.output[0].type.tensor_type.shape.dim] == ["N", 2]
    results = run(tuned, TEXT)
    wanted = linear(tuned, pooled(results["last_hidden_state"], pool or "mean"))
    assert_allclose(results["logits"], wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("pool", POOLED)
def test_without_a_mask_every_token_counts(pool):
    tuned = tuned_like_the_step(encoder(12, inputs="int64[N, T] ids"), TEXT, new_head=f"2,pool={pool}")
    results = run(tuned, TEXT)
    wanted = linear(tuned, pooled(results["last_hidden_state"], pool, np.ones_like(MASK)))
    assert_allclose(results["logits"], wanted, atol=1e-5)


def test_the_head_trains_whole_beside_adapters():
    keywords = {"new_head": 2, "lora": "rank=2"}
    trained = manifest(compile_model(encoder(11), loss="cross-entropy", **keywords))["gradients"]
    assert list(trained) == ["classifier.weight", "classifier.bias", "w.lora_A", "w.lora_B"]
    tuned_like_the_step(encoder(11), TEXT, **keywords)


def test_a_pooler_that_a_flag_names_is_replaced_and_exported_so():
    train = compile_model(encoder(), new_head=2, loss="cross-entropy,of=pooler_output")
    tuned = export(encoder(), random_state(train), new_head=2)
    shapes = {name: x.shape for name, x in run(tuned, TEXT).items()}
    assert shapes == {"last_hidden_state": (3, 4, 5), "pooler_output": (3, 2)}


@pytest.mark.parametrize(
    ("shape", "last", "axes"),
    [
        ("N, 4, H, W", "y = Relu(c)", (2, 3)),
        ("N, 6, 6, 4", "r = Relu(c)  y = Transpose <perm = [0, 2, 3, 1]> (r)", (1, 2)),
        ("N, 4, 1, 1", "r = Relu(c)  y = GlobalAveragePool(r)", (2, 3)),
        ("N, 4", "r = Relu(c)  p = GlobalAveragePool(r)  y = Flatten(p)", ()),
    ],
)
def test_a_vision_backbone(shape, last, axes):
    text = f"g (float[N, 3, 8, 8] x) => (float[{shape}] y) {{ c = Conv(x, w)  {last} }}"
    feeds = {"x": normal(2, 3, 8, 8)}
    tuned = tuned_like_the_step(with_weights(text, 11, w=(4, 3, 3, 3)), feeds, 1e-4, new_head=3)
    results = run(tuned, feeds)
    assert_allclose(results["logits"], linear(tuned, results["y"].mean(axes)), atol=1e-4)


DECODER = "e{0} = Gather(table, ids)  h{0} = Sin(e{0})  {1} = MatMul(h{0}, lm_head)"
BRANCHES = f"""logits = If(use_cache_branch) <
    then_branch = t () => (float[N, T, 7] a) {{ {DECODER.format(1, "a")} }},
    else_branch = e () => (float[N, T, 7] b) {{ {DECODER.format(2, "b")} }}>"""


@pytest.mark.parametrize("body", [DECODER.format(0, "logits"), BRANCHES], ids=["plain", "merged"])
def test_a_language_model_becomes_a_sequence_classifier(body):
    source = with_weights(
        f"""g (int64[N, T] ids, int64[N, all] attention_mask, float[N, P] past, bool use_cache_branch)
        => (float[N, T, 7] logits, float[N, P] present) {{ {body}  present = Identity(past) }}""",
        14,
        table=(7, 5),
        lm_head=(5, 7),
    )
    cached = {"attention_mask": np.hstack([np.ones((3, 2), int), MASK]), "past": normal(3, 2)}
    feeds = TEXT | cached | {"use_cache_branch": np.array(True)}
    tuned = tuned_like_the_step(source, feeds, new_head="2,pool=last")
    assert names(tuned.graph.output) == ["logits", "present"]
    assert "lm_head" not in stored(tuned)
    wanted = linear(tuned, pooled(np.sin(stored(tuned)["table"][IDS]), "last"))
    assert_allclose(run(tuned, feeds)["logits"], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "head", "message"),
    [
        (encoder(inputs="int64[N, T] ids, bool[N, T] padding_mask"), 2, "which tokens.*'padding_mask'"),
        (
            with_weights("g (float[N, 3] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(3, 4)),
            "2,pool=mean",
            "needs .batch, tokens, units.*Leave pool out",
        ),
        (with_weights("g (float[N, C] x) => (float[N, C] y) { y = Sin(x) }"), 2, "fixed number of units"),
        (with_weights("g (float[T, batch, 3] x) => (float[T, batch, 3] y) { y = Sin(x) }"), 2, "batch first"),
        (encoder(), "2,pool=max", "pool is one of mean, first, last"),
        (encoder(), "two", "takes N or N,pool="),
        (encoder(), "0", "positive whole number"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals(source, head, message):
    with pytest.raises(AutodiffError, match=message):
        compile_model(source, new_head=head)
