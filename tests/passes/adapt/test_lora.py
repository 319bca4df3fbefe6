import numpy as np
import pytest
from support import LOCAL, assert_gradients_match, compile_model, count, manifest, names, normal, run
from weights import assert_export_matches, export, operators, random_state, stored, with_weights

from onnx_autodiff import AutodiffError

LORA = "rank=2,alpha=3"
MATRIX = "g (float[4, 3] x) => (float[?, ?] y)"
IMAGE = "g (float[1, 4, 5, 5] x) => (float[?, ?, ?, ?] y)"
LINEAR = f"{LOCAL} Linear <t> (x, w) => (y) {{ y = Gemm <transB: int = @t> (x, w) }}"
FLOAT_LAYERS = {
    "MatMul": (f"{MATRIX} {{ y = MatMul(x, w) }}", (3, 5)),
    "MatMul on the left": (f"{MATRIX} {{ y = MatMul(w, x) }}", (5, 4)),
    "Gemm": (f"{MATRIX} {{ y = Gemm <transB = 1, alpha = 0.5> (x, w) }}", (5, 3)),
    "Gemm of a transpose": (f"{MATRIX} {{ y = Gemm <transA = 1> (x, w) }}", (4, 5)),
    "Gemm on the left": (f"{MATRIX} {{ y = Gemm <transA = 1, transB = 1> (w, x) }}", (3, 5)),
    "Transpose": (f"{MATRIX} {{ t = Transpose(w)  y = MatMul(x, t) }}", (5, 3)),
    "both ways": (f"{MATRIX} {{ h = MatMul(x, w)  y = Gemm <transB = 1> (h, w) }}", (3, 5)),
    "Conv": (f"{IMAGE} {{ y = Conv <strides = [2, 1], pads = [1, 0, 1, 1]> (x, w) }}", (3, 4, 3, 2)),
    "grouped Conv": (f"{IMAGE} {{ y = Conv <group = 2> (x, w) }}", (6, 2, 3, 3)),
    "depthwise Conv": (f"{IMAGE} {{ y = Conv <group = 4> (x, w) }}", (4, 1, 3, 3)),
    "Split": (
        f"""{MATRIX} {{ sizes = Constant <value_ints = [2, 4]> ()  q, kv = Split(w, sizes)
        a = Gemm <transB = 1> (x, q)  t = Transpose(kv)  b = MatMul(x, t)  y = Concat <axis = 1> (b, a) }}""",
        (6, 3),
    ),
    "Split of a transpose": (
        f"""{MATRIX} {{ t = Transpose(w)  q, k = Split <axis = -1, num_outputs = 2> (t)
        a = MatMul(x, q)  y = Gemm <transB = 1> (a, k) }}""",
        (4, 3),
    ),
    "Split of the inputs": (
        f"""{MATRIX} {{ p, q = Split <num_outputs = 2> (w)
        a = MatMul(x, p)  s = Sin(x)  y = Gemm(s, q, a) }}""",
        (6, 5),
    ),
    "SplitToSequence": (
        f"""{MATRIX} {{ two = Constant <value_int = 2> ()  zero = Constant <value_int = 0> ()
        parts = SplitToSequence(w, two)  q = SequenceAt(parts, zero)  v = SequenceAt(parts, two)
        a = Gemm <transB = 1> (x, q)  b = Gemm <transB = 1> (x, v)  y = Mul(a, b) }}""",
        (6, 3),
    ),
    "Slice at run time": (
        f"""{MATRIX} {{ zero = Constant <value_ints = [0]> ()  n = Shape <start = 1> (x)  m = Add(n, n)
        q = Slice(w, zero, n, zero)  k = Slice(w, n, m, zero)
        a = Gemm <transB = 1> (x, q)  b = Gemm <transB = 1> (x, k)  y = Mul(a, b) }}""",
        (9, 3),
    ),
    "Slice of both axes": (
        f"""{MATRIX} {{ from = Constant <value_ints = [1, 0]> ()  to = Constant <value_ints = [4, 6]> ()
        by = Constant <value_ints = [1, 2]> ()  q = Slice(w, from, to, "", by)  y = MatMul(x, q) }}""",
        (4, 7),
    ),
    "function": (f"{MATRIX} {{ y = local.Linear <t = 1> (x, w) }} {LINEAR}", (5, 3)),
    "If": (
        f"""{MATRIX} {{ c = Constant <value = bool {{1}}> ()
        y = If (c) <then_branch = a () => (float[4, 3] p) {{ p = MatMul(x, w) }},
                    else_branch = b () => (float[4, 3] q) {{ q = Neg(x) }}> }}""",
        (3, 3),
    ),
    "Loop": (
        f"""{MATRIX} {{ n = Constant <value = int64 {{2}}> ()
        y = Loop (n, "", x) <body = b (int64 i, bool c, float[4, 3] h) => (bool d, float[4, 3] k)
            {{ d = Identity(c)  p = MatMul(h, w)  k = Tanh(p) }}> }}""",
        (3, 3),
    ),
}


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


SCALES = {"s": np.float32(0.02), "z": np.uint8(50), "wide": np.float32(0.1), "mid": np.uint8(128)}
DYNAMIC = """q, qs, qz = DynamicQuantizeLinear(x)  i = {}(q, w, qz, z)
    f = Cast <to = 1> (i)  both = Mul(qs, s)  y = Mul(f, both)"""
STATIC = "q = QuantizeLinear(x, s, mid)  r = {}  y = DequantizeLinear(r, wide, mid)"
QUANTIZED_LAYERS = {
    "DequantizeLinear": (MATRIX, "d = DequantizeLinear(w, s, z)  y = MatMul(x, d)", (3, 5)),
    "MatMulInteger": (MATRIX, DYNAMIC.format("MatMulInteger"), (3, 5)),
    "ConvInteger": (IMAGE, DYNAMIC.format("ConvInteger"), (2, 4, 3, 3)),
    "QLinearMatMul": (MATRIX, STATIC.format("QLinearMatMul(q, s, mid, w, s, z, wide, mid)"), (3, 5)),
    "QLinearConv": (IMAGE, STATIC.format("QLinearConv(q, s, mid, w, s, z, wide, mid)"), (2, 4, 3, 3)),
    "QGemm": (
        MATRIX,
        STATIC.format('com.microsoft.QGemm <transB = 1> (q, s, mid, w, s, z, "", wide, mid)'),
        (5, 3),
    ),
    "DynamicQuantizeMatMul": (MATRIX, "y = com.microsoft.DynamicQuantizeMatMul(x, w, s, z)", (3, 5)),
    "MatMulIntegerToFloat": (
        MATRIX,
        "q = QuantizeLinear(x, s, mid)  y = com.microsoft.MatMulIntegerToFloat(q, w, s, s, mid, z)",
        (3, 5),
    ),
}


def feeds_for(model):
    return {"x": normal(*(dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim))}


def assert_starts_as_the_source(source, train):
    feeds = feeds_for(source)
    wanted = run(source, feeds)["y"]
    results = run(train, feeds | {"y_grad": np.ones_like(wanted)})
    np.testing.assert_allclose(results["y"], wanted, rtol=1e-5, atol=1e-5)
    assert list(manifest(train)["gradients"]) == ["w.lora_A", "w.lora_B"]
    assert results["w.lora_B_grad"].any()
    assert "w" not in names(train.graph.input)


@pytest.mark.parametrize("kind", FLOAT_LAYERS)
def test_a_float_layer_trains_beside_its_weight_and_is_merged(kind):
    text, shape = FLOAT_LAYERS[kind]
    source = with_weights(text, w=shape)
    assert_starts_as_the_source(source, compile_model(source, lora=LORA))
    tuned = assert_export_matches(source, feeds_for(source), lora=LORA)
    assert (operators(tuned), list(stored(tuned))) == (operators(source), ["w"])
    assert len(tuned.functions) == len(source.functions)


@pytest.mark.parametrize("kind", QUANTIZED_LAYERS)
def test_a_quantized_layer_keeps_its_side_branch_at_its_own_opset(kind):
    ports, body, shape = QUANTIZED_LAYERS[kind]
    source = with_weights(f"{ports} {{ {body} }}", opset=11, w=codes(*shape), **SCALES)
    assert_starts_as_the_source(source, compile_model(source, lora=LORA))
    tuned = assert_export_matches(source, feeds_for(source), lora=LORA)
    np.testing.assert_array_equal(stored(tuned)["w"], stored(source)["w"])


def test_packed_weights_take_their_sizes_from_the_node():
    source = with_weights(
        """g (float[2, 32] x) => (float[2, 3] y)
        { y = com.microsoft.MatMulNBits <K = 32, N = 3, bits = 4, block_size = 16> (x, w, s) }""",
        w=codes(3, 2, 8),
        s=(6,),
    )
    assert_starts_as_the_source(source, compile_model(source, lora=LORA))
    tuned = assert_export_matches(source, feeds_for(source), lora=LORA)
    assert [stored(tuned)[f"w.lora_{factor}"].shape for factor in "AB"] == [(32, 2), (2, 3)]


def test_the_change_is_the_product_times_alpha_over_rank():
    source = with_weights(FLOAT_LAYERS["MatMul"][0], w=(3, 5))
    a, b = normal(3, 2), normal(2, 5)
    tuned = export(source, {"w.lora_A": a, "w.lora_B": b}, lora=LORA)
    np.testing.assert_allclose(stored(tuned)["w"], stored(source)["w"] + 1.5 * a @ b, rtol=1e-5)


def test_the_adapters_get_true_gradients():
    source = with_weights(FLOAT_LAYERS["both ways"][0], w=(3, 5))
    train = compile_model(source, lora=LORA)
    feeds = feeds_for(source) | random_state(train) | {"y_grad": normal(4, 3)}
    assert_gradients_match(train, train, feeds)


def test_the_start_is_repeatable_and_within_the_bound_of_peft():
    source = with_weights("g (float[1, 100] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=(100, 4))
    train = compile_model(source, lora="")
    assert train == compile_model(source, lora="rank=8,alpha=8")
    assert 0.09 < np.abs(stored(train)["w.lora_A"]).max() <= 0.1


def two_layers():
    text = f"""{MATRIX} {{ h = local.Linear <t = 0> (x, first)  k = local.Linear <t = 1> (h, second)
        y = Add(k, bias) }} {LINEAR}"""
    return with_weights(text, first=(3, 5), second=(2, 5), bias=(2,))


@pytest.mark.parametrize(
    ("keywords", "trained"),
    [
        ({"lora": "target=s*"}, ["second.lora_A", "second.lora_B"]),
        ({"lora": "target=second|first", "freeze": "*_A"}, ["first.lora_B", "second.lora_B"]),
        (
            {"lora": "target=first", "wrt": ["bias", "first"]},
            ["bias", "first", "first.lora_A", "first.lora_B"],
        ),
    ],
)
def test_what_is_trained(keywords, trained):
    source = two_layers()
    assert list(manifest(compile_model(source, **keywords))["gradients"]) == trained
    assert count(assert_export_matches(source, feeds_for(source), **keywords), "Linear") == 2


def test_an_embedding_table_is_adapted_only_on_request_and_only_as_a_layer():
    source = with_weights(
        """g (int64[2] ids) => (float[2, 5] y)
        { e = Gather(table, ids)  h = MatMul(e, w)  t = Transpose(table)  y = MatMul(h, t) }""",
        table=(5, 3),
        w=(3, 3),
    )
    assert list(manifest(compile_model(source, lora=LORA))["gradients"]) == ["w.lora_A", "w.lora_B"]
    tuned = assert_export_matches(source, {"ids": np.array([1, 4])}, lora="target=table")
    assert operators(tuned) == operators(source)
    np.testing.assert_array_equal(stored(tuned)["table"], stored(source)["table"])


def test_a_product_of_two_weights_gets_one_adapter():
    source = with_weights(f"{MATRIX} {{ w = MatMul(u, v)  y = MatMul(x, w) }}", u=(3, 4), v=(4, 5))
    assert_export_matches(source, feeds_for(source), lora=LORA)


def test_a_sealed_function_is_not_opened():
    source = two_layers()
    source.functions[0].metadata_props.add(key="autodiff.recursive", value="false")
    with pytest.raises(AutodiffError, match=r"Cannot adapt 'first'.*local::Linear"):
        compile_model(source, lora=LORA)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ("rank=0", "rank is from 1"),
        ("alpha=-1", "alpha is positive"),
        ("rnak=2", "Did you mean 'rank'"),
        ("target=bias", "'bias' matches no tensor.*MatMul, Gemm and Conv"),
    ],
)
def test_wrong_settings(lora, message):
    with pytest.raises(AutodiffError, match=message):
        compile_model(two_layers(), lora=lora)


def test_a_model_without_layers():
    with pytest.raises(AutodiffError, match="no weight to adapt"):
        compile_model(with_weights(f"{MATRIX} {{ y = Mul(x, w) }}", w=(3,)), lora=LORA)


@pytest.mark.parametrize(
    "parts",
    [
        "p, q = Split <axis = 1, split = [2, 4]> (w)",
        "p = Slice <starts=[0], ends=[2], axes=[1]> (w)  q = Slice <starts = [0, 2], ends = [3, 6]> (w)",
    ],
)
def test_a_packed_weight_at_an_old_opset(parts):
    body = f"{parts}  a = MatMul(x, p)  b = MatMul(x, q)  y = Concat <axis = 1> (b, a)"
    source = with_weights(f"{MATRIX} {{ {body} }}", opset=9, w=(3, 6))
    assert operators(assert_export_matches(source, feeds_for(source), lora=LORA)) == operators(source)


def test_a_part_that_is_no_layers_keeps_its_values():
    body = "p, q = Split <num_outputs = 2> (w)  a = MatMul(x, p)  s = ReduceSum(q)  y = Mul(a, s)"
    source = with_weights(f"{MATRIX} {{ {body} }}", w=(6, 5))
    tuned = assert_export_matches(source, feeds_for(source), lora=LORA)
    np.testing.assert_array_equal(stored(tuned)["w"], stored(source)["w"])


def test_a_fixed_kernel_is_adapted_only_when_it_is_named():
    basis = np.cos(np.outer(np.arange(8), np.arange(5)) * np.pi / 4).astype(np.float32)
    text = "g (float[4, 8] x) => (float[?, ?] y) { f = MatMul(x, basis)  y = MatMul(f, w) }"
    source = with_weights(text, basis=basis, w=(5, 2))
    assert list(manifest(compile_model(source, lora=LORA))["gradients"]) == ["w.lora_A", "w.lora_B"]
    tuned = assert_export_matches(source, feeds_for(source), lora=LORA, wrt="basis.lora_B")
    assert not np.allclose(stored(tuned)["basis"], basis)
