import numpy as np
import pytest
from support import LOCAL, compile_model, manifest, normal, run
from weights import assert_export_matches, export, operators, stored, with_weights

from onnx_autodiff import AutodiffError

X = {"x": normal(4, 3)}
BODY = "p = MatMul(x, first)  h = Relu(p)"
CLASSIFIERS = {
    "Gemm": ("float[N, 4] y", "y = Gemm <transB = 1> (h, w, b)", (4, 5)),
    "MatMul and Add": ("float[N, 4] y", "m = MatMul(h, w)  a = Add(b, m)  y = Softmax(a)", (5, 4)),
    "Transpose": ("float[N, 4] y", "t = Transpose(w)  m = MatMul(h, t)  y = Add(m, b)", (4, 5)),
    "Reshape": (
        "float[N, 1, 4] y, int64[N, 1] label",
        """g = Gemm(h, w, b)  s = Constant <value = int64[3] {4, 1, 4}> ()  y = Reshape(g, s)
        label = ArgMax <axis = 2, keepdims = 0> (y)""",
        (5, 4),
    ),
    "computed Reshape": (
        "float[N, 4] y",
        """g = Gemm(h, w, b)  n = Constant <value = int64[1] {-1}> ()  c = Constant <value = int64[1] {4}> ()
        s = Concat <axis = 0> (n, c)  y = Reshape(g, s)""",
        (5, 4),
    ),
}


def classifier(kind, opset=18):
    outputs, head, shape = CLASSIFIERS[kind]
    text = f"g (float[N, 3] x) => ({outputs}) {{ {BODY}  {head} }}"
    return with_weights(text, opset, first=(3, 5), w=shape, b=(4,))


def dims(output):
    return [dim.dim_param or dim.dim_value for dim in output.type.tensor_type.shape.dim]


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_the_last_layer_is_replaced_under_its_names(kind, opset):
    source = classifier(kind, opset)
    train = compile_model(source, new_head=7)
    assert list(manifest(train)["gradients"]) == ["first", "w", "b"]
    assert train == compile_model(source, new_head=7)
    assert 0 < np.abs(stored(train)["w"]).max() <= 5**-0.5
    tuned = assert_export_matches(source, X, new_head=7)
    assert dims(tuned.graph.output[0]) == [*dims(source.graph.output[0])[:-1], 7]
    assert tuned.graph.output[1:] == source.graph.output[1:]
    assert run(tuned, X)["y"].shape[-1] == 7


def test_a_convolution_before_pooling():
    source = with_weights(
        """g (float[1, 3, 2, 2] x) => (float[1, 4, 1, 1] y)
        { c = Conv(x, w, b)  r = Relu(c)  y = GlobalAveragePool(r) }""",
        w=(4, 3, 1, 1),
        b=(4,),
    )
    tuned = assert_export_matches(source, {"x": normal(1, 3, 2, 2)}, new_head=2)
    assert (dims(tuned.graph.output[0]), operators(tuned)) == ([1, 2, 1, 1], operators(source))


def test_a_head_that_is_an_embedding_table_gets_its_own_weight():
    source = with_weights(
        """g (int64[2] ids) => (float[2, 5] y)
        { e = Gather(table, ids)  t = Transpose(table)  y = MatMul(e, t) }""",
        table=(5, 3),
    )
    tuned = assert_export_matches(source, {"ids": np.array([0, 3])}, new_head=2)
    assert {name: x.shape for name, x in stored(tuned).items()} == {"table": (5, 3), "head.weight": (3, 2)}


def test_a_head_in_a_function_trains_whole_beside_adapters():
    source = with_weights(
        f"""g (float[N, 3] x) => (float[N, 4] y) {{ h = local.Linear(x, first)  y = local.Linear(h, w) }}
        {LOCAL} Linear (x, w) => (y) {{ y = MatMul(x, w) }}""",
        first=(3, 5),
        w=(5, 4),
    )
    keywords = {"new_head": 2, "lora": "rank=2"}
    trained = manifest(compile_model(source, **keywords))["gradients"]
    assert list(trained) == ["w", "first.lora_A", "first.lora_B"]
    assert operators(assert_export_matches(source, X, **keywords))[0] == "Linear"


def test_a_quantized_head_becomes_a_float_one():
    source = with_weights(
        """g (float[N, 3] x) => (float[N, 4] y) {
            q, qs, qz = DynamicQuantizeLinear(x)  i = MatMulInteger(q, w, qz)  f = Cast <to = 1> (i)
            both = Mul(qs, s)  m = Mul(f, both)  y = Add(m, b) }""",
        w=np.ones((3, 4), np.uint8),
        s=np.float32(0.1),
        b=(4,),
    )
    tuned = assert_export_matches(source, X, new_head=2)
    assert (operators(tuned), sorted(stored(tuned))) == (["MatMul", "Add"], ["b", "head.weight"])


def test_the_range_of_the_old_head_no_longer_clips():
    source = with_weights(
        """g (float[N, 3] x) => (float[N, 4] y) { d = DequantizeLinear(w, s)  m = Gemm(x, d)
        q = QuantizeLinear(m, s)  y = DequantizeLinear(q, s) }""",
        w=np.ones((3, 4), np.uint8),
        s=np.float32(0.1),
    )
    tuned = assert_export_matches(source, X, new_head=2)
    np.testing.assert_allclose(run(tuned, X)["y"], X["x"] @ stored(tuned)["head.weight"], atol=1e-6)


@pytest.mark.parametrize(
    ("outputs", "body", "width", "message"),
    [
        ("float[N, 3] y", "m = MatMul(x, w)  a = Add(m, x)  y = Softmax(a)", 3, "finds no last linear layer"),
        ("float[N, 3] y, float[N, 3] z", "y = Sin(x)  z = Cos(x)", 3, "one float output.*'y', 'z'"),
        ("float[N, 3] y, float[N, 3] z", "y = MatMul(x, w)  z = Gemm(x, w)", 3, "has 2:\n.*MatMul.*\n.*Gemm"),
        (
            "float[N] y",
            "m = MatMul(x, w)  a = Constant <value = int64[1] {1}> ()  y = Squeeze(m, a)",
            1,
            "does not fit.*Squeeze",
        ),
    ],
)
def test_refusals(outputs, body, width, message):
    source = with_weights(f"g (float[N, 3] x) => ({outputs}) {{ {body} }}", w=(3, width))
    with pytest.raises(AutodiffError, match=message):
        compile_model(source, new_head=2)


def test_export_needs_the_values_of_the_head():
    with pytest.raises(AutodiffError, match="no values for the new head"):
        export(classifier("Gemm"), {"first": normal(3, 5)}, new_head=2)
