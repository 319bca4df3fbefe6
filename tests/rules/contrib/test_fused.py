"""The decompositions compute what onnxruntime's kernels do, in the cases that the sample table leaves out."""

import numpy as np
import onnx
import pytest
from releases import needs_recent
from sampling import Fixed, Sample
from support import assert_gradients_match, compile_model, count, f32, gradients, manifest, normal, parse, run

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.engine.ort import onnxruntime

MS = "com.microsoft"
GEMM = {"a": (2, 3), "b": (3, 4), "c": (4,)}
CONV = {"x": (1, 2, 3, 3), "w": (2, 2, 2, 2)}
SPLIT = {"q": (2, 2, 3, 2), "k": (2, 2, 4, 2), "v": (2, 2, 4, 2)}
MERGED = {"q": (2, 3, 4), "k": (2, 4, 4), "v": (2, 4, 4)}
PROJECTED = {"x": (2, 3, 2), "w": (2, 12), "b": (12,)}
TABLES = {"c": (8, 8), "s": (8, 8)}
LOWEST = np.finfo(np.float32).min


def i32(*values):
    return np.array(values, np.int32)


def hiding(fill):
    return Fixed(np.array([[0, fill, 0, 0], [fill] * 4, [fill, 0, 1, fill]], np.float32))


def grouped(attributes, last, longest, tokens=3, past=0, extra="", **inputs):
    """`last` has the position of each example's last token."""
    batch, names = len(last), "pk, pv" if past else '"", ""'
    inputs |= dict.fromkeys(["pk", "pv"] if past else [], (batch, 1, past, 16))
    return Sample(
        f"""y, y1, y2 = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1{attributes}>
        (q, k, v, {names}, last, longest{extra})""",
        q=(batch, tokens, 32),
        k=(batch, tokens, 16),
        v=(batch, tokens, 16),
        last=i32(*last),
        longest=np.int32(longest),
        **inputs,
    )


CASES = {
    "a row of minus infinity": Sample("y = Attention(q, k, v, m)", opset=23, m=hiding(-np.inf), **SPLIT),
    "a row of the lowest float": Sample("y = Attention(q, k, v, m)", opset=23, m=hiding(LOWEST), **SPLIT),
    "the lowest float at opset 25": Sample(
        "y = Attention(q, k, v, m)",
        opset=25,
        m=hiding(LOWEST),
        **SPLIT | {"q": Fixed(normal(2, 2, 3, 2)), "k": Fixed(normal(2, 2, 4, 2))},
    ),
    "a short mask": Sample('y = Attention(q, k, v, m, "", "", n)', opset=25, m=(3, 3), n=[2, 3], **SPLIT),
    "a mask for each head": Sample("y = Attention(q, k, v, m)", opset=23, m=(2, 3, 4), **SPLIT),
    "raw scores": Sample('y, "", "", y3 = Attention<softcap=0.5>(q, k, v)', opset=23, **SPLIT),
    "masked scores": Sample(
        'y, "", "", y3 = Attention<softcap=0.5, qk_matmul_output_mode=2>(q, k, v, m)',
        opset=23,
        m=(3, 4),
        **SPLIT,
    ),
    "batch flips": Sample(
        f"y = {MS}.FusedMatMul<transA=1, transB=1, transBatchA=1, transBatchB=1>(a, b)",
        a=(3, 2, 1, 4),
        b=(5, 2, 1, 3),
    ),
    "a flipped vector": Sample(f"y = {MS}.FusedMatMul<transA=1>(a, b)", a=(3,), b=(3, 2)),
    **{
        f"Gemm {name}": Sample(f'y = {MS}.FusedGemm<activation="{name}"{settings}>(a, b, c)', **GEMM)
        for name, settings in {
            "Relu": "",
            "Softplus": "",
            "LeakyRelu": ", activation_alpha=0.3",
            "Selu": ", activation_alpha=0.3, activation_gamma=2.0",
            "HardSigmoid": ", activation_alpha=0.3, activation_beta=0.4",
        }.items()
    },
    **{
        f"Conv {name}": Sample(
            f'y = {MS}.FusedConv<activation="{name}", activation_params={values}>(x, w)', **CONV
        )
        for name, values in {"LeakyRelu": [0.3], "Clip": [-0.5, 1.0], "HardSigmoid": [0.3, 0.4]}.items()
    },
    "a shared skip": Sample(f"y = {MS}.SkipLayerNormalization(x, s, g)", x=(2, 3, 4), s=(3, 4), g=(4,)),
    "given positions": Sample(
        f"""y, n = {MS}.EmbedLayerNormalization(ids, "", words, places, "", g, b, mask, at)
        f = Cast<to=1>(n) scalar = ReduceSum<keepdims=0>(g) y1 = Mul(f, scalar)""",
        ids=i32([0, 4, 4], [2, 1, 0]),
        words=(5, 4),
        places=(4, 4),
        g=(4,),
        b=(4,),
        mask=i32([1, 0, 1], [1, 0, 0]),
        at=i32([3, 0, 1]),
        sized=["words", "places", "g", "b"],
    ),
    "ends and starts": Sample(f"y = {MS}.Attention<num_heads=2>(x, w, b, m)", m=i32(3, 2, 1, 0), **PROJECTED),
    "a mask for each query": Sample(
        f"y = {MS}.Attention<num_heads=2, mask_filter_value=-1.0, scale=0.3, unidirectional=1>(x, w, b, m)",
        m=(normal(2, 3, 3) > 0).astype(np.int32),
        **PROJECTED,
    ),
    "uneven projections": Sample(
        f'y = {MS}.Attention<num_heads=2, qkv_hidden_sizes=[2, 2, 8]>(x, w, b, "", "", e)',
        e=(2, 1, 3, 3),
        **PROJECTED,
    ),
    "left padding at the lowest float": Sample(
        f"""y = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1, mask_filter_value={LOWEST}>
        (q, k, v, "", m)""",
        **dict.fromkeys("qk", Fixed(normal(2, 3, 4))),
        v=(2, 3, 4),
        m=i32([0, 1, 1], [1, 1, 1]),
    ),
    "causal across": Sample(f"y = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v)", **MERGED),
    "a lone query": Sample(
        f"y = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v)", **MERGED | {"q": (2, 1, 4)}
    ),
    "cached keys": Sample(
        f"y = {MS}.MultiHeadAttention<num_heads=2>(q, k, v, b)", b=(12,), **SPLIT | {"q": (2, 3, 4)}
    ),
    "a past": Sample(
        f'y, y1, y2 = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, b, "", "", pk, pv)',
        b=(12,),
        **dict.fromkeys("qkv", (2, 3, 4)),
        **dict.fromkeys(["pk", "pv"], (2, 2, 2, 2)),
    ),
    "a masked past, and more keys than queries": Sample(
        f'y, y1, y2 = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, "", m, "", pk, pv)',
        m=i32([1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]),
        **MERGED | dict.fromkeys(["pk", "pv"], (2, 2, 2, 2)),
    ),
    "a length without a past": Sample(
        f'y = {MS}.MultiHeadAttention<num_heads=2>(q, k, v, "", "", "", "", "", n)', n=i32(2), **MERGED
    ),
    "a length without a shared buffer": Sample(
        f'y, y1 = {MS}.Attention<num_heads=2>(x, w, b, "", p, "", n)',
        p=(2, 2, 2, 1, 2),
        n=i32(0),
        **PROJECTED,
    ),
    "a mask of one column": Sample(
        f"y = {MS}.Attention<num_heads=2, mask_filter_value=-1e9>(x, w, b, m)", m=i32([0], [1]), **PROJECTED
    ),
    "part of each head turned, by a full table": Sample(
        f"y = {MS}.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, at, c, s)",
        x=(1, 2, 32),
        at=[[7, 1]],
        **TABLES,
    ),
    "a padded prompt": grouped(", softcap=0.7, scale=0.4", [2, 1], 3),
    "a padded prompt in a window": grouped(", local_window_size=2", [4, 1], 5, tokens=5),
    "a padded prompt, turned": grouped(", do_rotary=1", [2, 0], 3, extra=", c, s", **TABLES),
    "a prompt in a buffer": grouped(", smooth_softmax=1", [2, 2], 3, past=5),
    "a later prompt": grouped(
        ", do_rotary=1, rotary_interleaved=1", [4], 5, past=2, extra=", c, s", **TABLES
    ),
    "keys that another layer cached": Sample(
        f"y, y1, y2 = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, k, pk, pv, last, longest)",
        q=(1, 2, 32),
        k=Fixed(normal(1, 0, 16)),
        **dict.fromkeys(["pk", "pv"], (1, 1, 4, 16)),
        last=i32(3),
        longest=i32(4),
    ),
    "an empty past": Sample(
        f"y, y1, y2 = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, v, p, p, last, longest)",
        q=(1, 2, 32),
        **dict.fromkeys("kv", (1, 2, 16)),
        p=Fixed(normal(1, 1, 0, 16)),
        last=i32(1),
        longest=i32(2),
    ),
    "both directions": grouped(", causal=0", [2, 1], 3),
    "positions of a prompt": grouped(
        ", do_rotary=1", [2, 2], 3, extra=", c, s, at", at=[[2, 5, 1], [4, 0, 3]], **TABLES
    ),
    "positions, a bias and sinks": grouped(
        ", do_rotary=1, softcap=0.7",
        [3, 2],
        4,
        tokens=1,
        past=6,
        extra=", c, s, at, e, sinks",
        at=[[5], [1]],
        e=(2, 1, 1, 4),
        sinks=(2,),
        **TABLES,
    ),
    "packed heads, partly turned": Sample(
        f"""y, y1, y2 = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>
        (q, "", "", "", "", last, longest, c, s)""",
        q=(1, 3, 128),
        last=i32(2),
        longest=i32(3),
        **TABLES,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_kernel(name):
    if name.startswith(("a row of", "masked scores", "a padded prompt")):
        needs_recent(name)
    case = CASES[name]
    source = case.model(dynamic=True)
    assert_gradients_match(source, compile_model(source, wrt=case.wrt), case.values, case.step, directions=1)


@pytest.mark.parametrize("opset", [23, 25])
def test_masked_scores_hold_what_the_runtime_writes(opset):
    needs_recent("masked scores")
    body = 'y, "", "", y3 = Attention<is_causal=1, qk_matmul_output_mode=2>(q, k, v)'
    case = Sample(body, opset=opset, **SPLIT)
    source = case.model(dynamic=False)
    results = run(compile_model(source, wrt="q", of="y"), case.values | {"y_grad": case.values["q"]})
    np.testing.assert_allclose(results["y3"], run(source, case.values)["y3"], atol=1e-6)


def test_attention_does_not_hide_nan():
    case = Sample("y = Attention(q, k, v, m)", opset=23, m=hiding(-np.inf), **SPLIT)
    feeds = case.values | {"q": np.full(SPLIT["q"], np.nan, np.float32), "y_grad": case.values["q"]}
    assert np.isnan(run(compile_model(case.model(dynamic=False), wrt="q"), feeds)["y"][:, :, 0]).all()


def test_swiglu_runs_although_its_source_does_not():
    needs_recent("opset 28")
    source = parse("g (float[2] a, float[2] b) => (float[2] y) { y = SwiGLU<alpha=0.5>(a, b) }", opset=28)
    a, b = f32(-1, 2), f32(3, 4)
    with pytest.raises(Exception, match="Swish"):
        run(source, {"a": a, "b": b})
    got = gradients(compile_model(source), {"a": a, "b": b}, {"y": f32(1, 1)})
    gate = 1 / (1 + np.exp(-0.5 * a))
    np.testing.assert_allclose(got["a"], b * gate * (1 + 0.5 * a * (1 - gate)), rtol=1e-5)
    np.testing.assert_allclose(got["b"], a * gate, rtol=1e-5)


@pytest.mark.parametrize("loss", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_batch_of_ignored_labels_gives_zeros(loss, reduction):
    source = f"""g (float[N, 3] x, int64[N] t) => (float y) {{
        y = {loss}<ignore_index=-100, reduction="{reduction}">(x, t) }}"""
    feeds = {"x": normal(2, 3), "t": np.array([-100, -100])}
    assert not run(compile_model(source), feeds)["x_grad"].any()


@pytest.mark.parametrize(
    ("node", "advice"),
    [
        (f'{MS}.FusedGemm<activation="ScaledTanh">(x, x)', "activation ScaledTanh"),
        (f"{MS}.Attention<num_heads=1, do_rotary=1>(x, x)", "do_rotary"),
        (f"{MS}.MultiHeadAttention<num_heads=1>(x)", "packed inputs"),
        (f'{MS}.MultiHeadAttention<num_heads=1>(x, x, x, "", "", x, x, x)', "present_key"),
        (f'{MS}.MultiHeadAttention<num_heads=1>(x, x, x, "", "", "", x, x, x)', "shared buffer"),
        (f"{MS}.CausalConvWithState<state_window=2>(x, x)", "state_window"),
        (f"{MS}.LinearAttention<q_num_heads=1, kv_num_heads=1, state_window=2>(x, x, x)", "state_window"),
        (f'{MS}.MoE<use_sparse_mixer=1>(x, x, x, "", x)', "use_sparse_mixer"),
        (f'{MS}.MoE(x, x, x, "", x, "", x)', "fc3"),
        (f'{MS}.QMoE<quant_type="fp4">(x, x, x, x, "", x, x)', "not integers"),
        (f"{MS}.MatMulBnb4<K=2, N=2, block_size=16, quant_type=0, transB=0>(x, x, x)", "transB=0"),
        (f"{MS}.QuickGelu<beta=1.0>(x)", "beta"),
        (f"{MS}.nchwc.ReorderInput(x)", "ORT_ENABLE_EXTENDED"),
    ],
)
def test_what_is_not_reproduced_is_refused(node, advice):
    source = parse(f"g (float[2, 2] x) => (float[2, 2] y) {{ y = {node} }}")
    source.opset_import.add(domain=f"{MS}.nchwc", version=1)
    with pytest.raises(AutodiffError, match=advice):
        compile_model(source)


def test_the_weights_of_fused_layers_are_trained_by_default():
    source = parse(f"""g (int32[1, 2] ids) => (float[1, 2, 2] y)
        <float[2, 2] words = {{1, 2, 4, 3}}, float[2, 2] places = {{0, 0, 0, 0}}, float[2] g = {{1, 1}},
         float[2] b = {{0, 0}}, float[2, 6] w = {{1, 0, 1, 0, 1, 0, 0, 1, 0, 1, 0, 1}},
         float[6] c = {{0, 0, 0, 0, 0, 0}}> {{
        x, n = {MS}.EmbedLayerNormalization(ids, "", words, places, "", g, b)
        y = {MS}.Attention<num_heads=1>(x, w, c) }}""")
    assert list(manifest(compile_model(source))["gradients"]) == ["words", "places", "g", "b", "w", "c"]


def test_what_the_optimiser_writes_has_the_gradients_of_its_source(tmp_path):
    """Below opset 17, it puts both norms in the standard domain, which has neither."""
    case = Sample(
        """two = Constant<value_float=2.0>() tiny = Constant<value_float=0.001>()
        mean = ReduceMean<axes=[-1]>(x) centred = Sub(x, mean) squares = Pow(centred, two)
        variance = ReduceMean<axes=[-1]>(squares) safe = Add(variance, tiny) deviation = Sqrt(safe)
        unit = Div(centred, deviation) scaled = Mul(unit, g) h = Add(scaled, b)
        powers = Pow(h, two) power = ReduceMean<axes=[-1]>(powers) floored = Add(power, tiny)
        root = Sqrt(floored) normed = Div(h, root) y = Mul(normed, g)""",
        opset=14,
        x=(2, 4),
        g=Fixed(f32(1, 2, 3, 4)),
        b=Fixed(f32(1, 0, 2, 1)),
    )
    source, options = case.model(dynamic=False), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(source.SerializeToString(), options)
    optimised = onnx.load(options.optimized_model_filepath)
    assert count(optimised, "LayerNormalization") == count(optimised, "SimplifiedLayerNormalization") == 1
    assert_gradients_match(source, compile_model(optimised, wrt="x"), case.values)


@pytest.mark.parametrize(
    "reader", [f"{MS}.MultiHeadAttention<num_heads=1>(h, h, h)", "LayerNormalization(h, g)"]
)
def test_an_unknown_operator_before_the_path_is_named_where_it_hides_a_shape(reader):
    source = f"""g (float[1, 2, 2] x, float[2, 2] w, float[2] g) => (float[1, 2, 2] y) {{
        a = {MS}.Unheard(x) h = MatMul(a, w) y = {reader} }}"""
    with pytest.raises(AutodiffError, match=f"unknown after node .*{MS}::Unheard"):
        compile_model(source, wrt=["w", "g"], allow_unused=True)
