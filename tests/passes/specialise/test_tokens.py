"""A job's model skips tokens, and still has the loss and the gradients of the whole one."""

import gc
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest
from decoders import FEEDING, batch, compiled, decoder, proto
from releases import needs_recent
from support import count, manifest, nodes, normal, parse, run

from onnx_autodiff.compiler.options import Feeding
from onnx_autodiff.passes.specialise import chunked_head, counted_tokens
from onnx_autodiff.runtime.check.check import check_compiled


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(counted_tokens, "FEWEST_CHUNKED", 50)
    monkeypatch.setattr(chunked_head, "CHUNK", 4)


def assert_same_results(source, feeds, feeding=FEEDING, **flags):
    whole, short = proto(source, **flags), proto(source, feeding, **flags)
    wanted, found = run(whole, feeds), run(short, feeds)
    for name in "loss", *manifest(whole)["gradients"].values():
        np.testing.assert_allclose(found[name], wanted[name], rtol=1e-4, atol=2e-6, err_msg=name)
    return short


def rows_of(model, name, feeds):
    """How many tokens the product of that name gets."""
    (node,) = (x for x in model.graph.node if x.op_type == "MatMul" and x.input[1] == name)
    model.graph.output.append(onnx.ValueInfoProto(name=node.output[0]))
    return np.prod(run(model, feeds)[node.output[0]].shape[:2])


def test_a_shared_prefix_is_computed_once_and_the_head_only_where_there_is_a_label():
    short = assert_same_results(decoder(), batch())
    assert rows_of(short, "qkv", batch()) == 4 + 3 * 5
    assert rows_of(short, "wide", batch()) == rows_of(short, "head", batch()) == 4 + 2 + 3
    assert [x.name for x in short.graph.output if x.name in ("logits", "present_key")] == []


@pytest.mark.parametrize(
    "feeds",
    [
        batch(shared=0),
        batch(shared=9, labelled_from=1),
        batch(shared=9, lengths=(2, 9)),
        batch(lengths=(6,)),
        batch(labelled_from=99),
    ],
    ids=["nothing shared", "all shared and labelled", "padding in the prefix", "one example", "no label"],
)
@pytest.mark.parametrize("is_chunked", [False, True])
def test_any_batch_gives_the_same_gradients(feeds, is_chunked, request):
    feeding = FEEDING
    if is_chunked:
        request.getfixturevalue("small_chunks")
        feeding = Feeding(FEEDING.empty, tokens="input_ids", ignored_padding="attention_mask")
    assert count(assert_same_results(decoder(), feeds, feeding), "Loop") == is_chunked


@pytest.mark.parametrize(
    "flags",
    [
        {"wrt": ["qkv", "wide"]},
        {"wrt": "head"},
        {"loss": "cross-entropy,of=logits,shift,reduction=sum,weight=" + ":".join(["1", "3"] * 25)},
    ],
    ids=["frozen head", "head alone", "class weights"],
)
@pytest.mark.usefixtures("small_chunks")
def test_chunks_pass_the_check(flags, tmp_path):
    needs_recent("a padded prompt in GroupQueryAttention")
    onnx.save(decoder(), tmp_path / "model.onnx")
    assert count(assert_same_results(decoder(), batch(), **flags), "Loop") == 1
    report = check_compiled(compiled(tmp_path / "model.onnx", FEEDING, **flags), batch(), batch(), print)
    assert (report.status, report.not_compared) == ("passed", []), report.reason


def test_the_check_notices_a_model_that_skips_the_wrong_tokens(monkeypatch, tmp_path):
    take = counted_tokens.take_tokens
    monkeypatch.setattr(counted_tokens, "take_tokens", lambda x, places: take(x, places - (x.shape[2] != 1)))
    onnx.save(decoder(), tmp_path / "model.onnx")
    report = check_compiled(compiled(tmp_path / "model.onnx", FEEDING), batch(), batch(), print)
    assert report.status == "failed"
    assert "The output 'loss' differs" in report.reason


@pytest.mark.parametrize(
    ("changes", "feeding"),
    [
        ({"attention": ", causal=0"}, FEEDING),
        ({"embedding": "mean = ReduceMean(embedded, axis)  x = Add(embedded, mean)"}, FEEDING),
        ({}, Feeding()),
    ],
    ids=["not causal", "later tokens reach the first", "the cache may be full"],
)
def test_no_prefix_is_shared_without_its_precondition(changes, feeding):
    assert rows_of(assert_same_results(decoder(**changes), batch(), feeding), "qkv", batch()) == 27


@pytest.mark.parametrize("tail", ["hidden = CumSum(bent, one)", "hidden = Softmax<axis=1>(bent)"])
def test_a_layer_before_one_that_mixes_tokens_gets_them_all(tail):
    short = assert_same_results(decoder(tail=tail), batch())
    assert (rows_of(short, "wide", batch()), rows_of(short, "head", batch())) == (27, 9)


@pytest.mark.parametrize(
    "flags", [{"loss": "cross-entropy,of=logits,shift,label_smoothing=0.1"}, {"stop_gradient": "projected"}]
)
def test_all_tokens_stay_where_something_else_reads_them(flags):
    assert rows_of(assert_same_results(decoder(), batch(), **flags), "head", batch()) == 27


@pytest.mark.parametrize("pool", ["first", "last"])
def test_a_head_on_one_token_needs_the_last_layers_for_that_token_alone(pool):
    feeds = batch() | {"logits_target": np.array([0, 2, 1])}
    short = assert_same_results(decoder(), feeds, new_head=f"3,pool={pool}", loss="cross-entropy")
    assert rows_of(short, "wide", feeds) == 3


@pytest.mark.parametrize("other_output", ["", ", float[N, T, 4] h"])
def test_a_classifier_s_first_token(other_output):
    source = parse(f"""g (float[N, T, 3] x) => (float[N, 4] logits{other_output}) {{
        first = Constant<value_int=0>()  m = MatMul(x, w)  h = Tanh(m)  t = Gather<axis=1>(h, first)
        logits = MatMul(t, v) }}""")
    source.graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(i, 4), x) for i, x in enumerate("wv", 3)
    )
    feeds = {"x": normal(2, 5, 3), "logits_target": np.array([1, 3])}
    short = assert_same_results(source, feeds, Feeding(), loss="cross-entropy,of=logits")
    assert rows_of(short, "w", feeds) == 2


@pytest.mark.parametrize("side", [slice(None), slice(None, None, -1)], ids=["right", "left"])
@pytest.mark.parametrize(("ignored", "rows"), [("attention_mask", 24), ("", 27)])
def test_padding_is_skipped_only_where_it_is_known_to_be_ignored(side, ignored, rows):
    source = parse("""g (int64[N, T] input_ids, int64[N, T] attention_mask)
        => (float[N, T, 5] last_hidden_state) {
        time = Constant<value_ints=[1]>()  last = Constant<value_ints=[2]>()
        e = Gather(table, input_ids)  keys = MatMul(e, w)  real = Cast<to=1>(attention_mask)
        column = Unsqueeze(real, last)  kept = Mul(keys, column)  context = ReduceSum(kept, time)
        mixed = Add(e, context)  bent = Tanh(mixed)  last_hidden_state = MatMul(bent, v) }""")
    weights = {"table": normal(40, 4), "w": normal(4, 4)[:, :1] / 9, "v": normal(4, 5)}
    source.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    feeds = {x: batch()[x][:, side] for x in ("input_ids", "attention_mask")} | {
        "logits_target": np.arange(3)
    }
    feeding = Feeding(tokens="input_ids", ignored_padding=ignored)
    short = assert_same_results(source, feeds, feeding, new_head=3, loss="cross-entropy")
    assert rows_of(short, "w", feeds) == rows_of(short, "v", feeds) == rows


def test_the_branch_for_a_full_cache_is_dropped():
    text = """g (float[N, 3] x, bool[1] use_cache_branch) => (float[N, 3] logits) <float[3] w = {1, 2, 3}> {
        logits = If(use_cache_branch) <then_branch = a () => (float[N, 3] p) { p = Add(x, w) },
            else_branch = b () => (float[N, 3] q) { q = Mul(x, w) }> }"""
    feeds = {"x": normal(2, 3), "use_cache_branch": np.array([False]), "logits_target": normal(2, 3, seed=1)}
    assert not count(
        assert_same_results(parse(text), feeds, Feeding(false=("use_cache_branch",)), loss="mse"), "If"
    )


@pytest.mark.parametrize(("longest", "softmaxes"), [(20, 1), (300, 2)])
def test_attention_is_recomputed_for_long_texts(longest, softmaxes):
    short = assert_same_results(decoder(), batch(), Feeding(FEEDING.empty, longest=longest))
    assert sum(x.op_type == "Softmax" for x in nodes(short)) == softmaxes


def test_a_rule_shares_a_recomputed_value_so_that_onnxruntime_does_not_save_it(tmp_path):
    source = decoder(tail="gate = Sigmoid(bent)  silu = Mul(bent, gate)  hidden = Mul(silu, up)")
    short = assert_same_results(source, batch(), Feeding(FEEDING.empty, longest=300))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "loaded.onnx"), 4
    onnxruntime.InferenceSession(short.SerializeToString(), options)
    loaded = nodes(onnx.load(options.optimized_model_filepath))
    readers = [sum(x.output[0] in y.input for y in loaded) for x in loaded if x.op_type == "Sigmoid"]
    assert count(short, "Sigmoid") == 2
    assert readers[:-1] in ([], [1])  # The forward one is fused, or feeds its product alone.


def test_nothing_keeps_the_graph_of_a_compile_alive():
    graph = weakref.ref(compiled(decoder(), FEEDING).model.graph.metadata_props.setdefault("mark", Mark()))
    gc.collect()
    assert graph() is None


class Mark(str):
    """A text that a weak reference can point to."""


@pytest.mark.parametrize("mask", ["Cast<to=9>(attention_mask)", "Greater(input_ids, none)"])
@pytest.mark.parametrize(
    "pooling",
    [
        "k = Where(column, h, penalty)  pooled = ReduceMax<keepdims=0>(k, time)",
        """s = MatMul(h, q)  k = Where(column, s, penalty)  same = Transpose<perm=[0, 1, 2]>(k)
        twice = Add(same, same)  a = Softmax<axis=1>(twice)  e = Exp(h)  weighed = Mul(a, e)
        pooled = ReduceSum<keepdims=0>(weighed, time)""",
    ],
    ids=["max", "attention"],
)
def test_the_penalty_of_padding_is_not_skipped_with_it(pooling, mask):
    source = parse(f"""g (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 3] logits) {{
        time = Constant<value_ints=[1]>()  last = Constant<value_ints=[2]>()  none = Constant<value_int=0>()
        penalty = Constant<value_float=-1e4>()  real = {mask}  column = Unsqueeze(real, last)
        x = Gather(table, input_ids)  m = MatMul(x, w)  r = Relu(m)  h = Neg(r)  {pooling}
        logits = MatMul(pooled, v) }}""")
    weights = {"table": normal(41, 4), "w": np.abs(normal(4, 4)), "q": normal(4, 1), "v": normal(4, 3)}
    weights["table"] = np.abs(weights["table"]) / 4
    used = (onnx.numpy_helper.from_array(x, k) for k, x in weights.items() if k != "q" or "(h, q)" in pooling)
    source.graph.initializer.extend(used)
    feeds = {"attention_mask": batch()["attention_mask"], "logits_target": np.arange(3)}
    feeds["input_ids"] = (batch()["input_ids"] + 1) * feeds["attention_mask"]
    feeding = Feeding(tokens="input_ids", ignored_padding="attention_mask")
    assert count(assert_same_results(source, feeds, feeding, loss="cross-entropy"), "NonZero") == 1


def test_padding_stays_where_a_convolution_reads_it():
    source = parse("""g (int64[N, T] input_ids, int64[N, T] attention_mask) => (float[N, 3] logits) {
        time = Constant<value_ints=[2]>()  e = Gather(table, input_ids)  m = MatMul(e, w)
        t = Transpose<perm=[0, 2, 1]>(m)  c = Conv<pads=[1, 1]>(t, kernel)
        logits = ReduceMean<keepdims=0>(c, time) }""")
    weights = {"table": normal(40, 4), "w": normal(4, 5), "kernel": normal(3, 5, 3)}
    source.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    feeds = {x: batch()[x] for x in ("input_ids", "attention_mask")} | {"logits_target": np.arange(3)}
    feeding = Feeding(tokens="input_ids", ignored_padding="attention_mask")
    assert not count(assert_same_results(source, feeds, feeding, loss="cross-entropy"), "NonZero")


def test_the_check_of_a_run_leaves_the_types_of_its_float16_model_alone(monkeypatch, tmp_path):
    monkeypatch.setattr("onnx_autodiff.runtime.check.check.will_fork", lambda: True)
    source = parse("g (float16[N, 4] x) => (float16[N, 3] y) { y = MatMul(x, w) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(4, 3).astype(np.float16), "w"))
    onnx.save(source, tmp_path / "model.onnx")
    step = compiled(tmp_path / "model.onnx", Feeding(), loss="mse", optimizer="adam")
    feeds = {"x": normal(2, 4).astype(np.float16), "y_target": normal(2, 3).astype(np.float16)}
    assert check_compiled(step, feeds, feeds, print).status == "passed"
