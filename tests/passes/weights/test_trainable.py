import numpy as np
import onnx
import pytest
from support import LOCAL, compile_model, manifest, normal, parse

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.passes.weights.trainable import classify_weights, constants_that_are_weights

ANGLES = np.arange(4)[:, None] * [1, 0.1]
LEARNED = [0.2547912]


def model_of(body, values, name="c", functions=""):
    """A model whose one initializer is called `c` in `body`, and `name` in the file."""
    body = body.replace("(c", f'("{name}"').replace(" c)", f' "{name}")').replace(" c,", f' "{name}",')
    model = parse(f"g (float[N] x, bool[N] on, int64[N] at) => (float[N] y) {{ {body} }} {functions}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values, np.float32), name))
    return model


def reason(model):
    (found,) = classify_weights(load_model(model).model).values()
    return found


@pytest.mark.parametrize(
    ("body", "values", "name", "why"),
    [
        ("y = Mul(x, c)", 2, "c", "rank-0"),
        ("y = Mul(x, c)", normal(2), "autodiff/c", "earlier compile"),
        ("m = Identity(c)  y = BatchNormalization(x, x, x, m, x)", normal(2), "c", "statistic"),
        ("y = Sub(x, c)", normal(2), "bn.running_mean", "statistic"),
        ("y = DequantizeLinear(at, c)", normal(2), "c", "quantization"),
        ("q, s, z = DynamicQuantizeLinear(x)  y = Mul(s, c)", normal(2), "c", "quantization"),
        ('y = Resize(x, "", c)', [1, 2], "c", "setting"),
        ("y = STFT(x, at, c)", normal(4), "c", "setting"),
        ("y = Clip(x, c)", [0.5], "c", "setting"),
        ("y = CastLike(x, c)", normal(2), "c", "shape or type"),
        ("s = Slice(c, at, at)  b = Cast<to=9>(s)  y = Where(b, x, x)", normal(2), "c", "mask"),
        ("y = Mul(x, c)", np.tri(4), "attn.bias", "mask"),
        ("y = Add(x, c)", [[0, -100], [-100, 0]], "c", "mask"),
        ("y = Add(x, c)", [0, -np.inf], "c", "mask"),
        ("y = Mul(x, c)", np.cos(ANGLES), "c", "rotary"),
        ("a = MatMul(c, x)  t = Transpose(a)  y = Cos(t)", [[1], [0.1], [0.01]], "val_3", "rotary"),
        ("a = Add(x, c)  y = Sqrt(a)", [1e-5], "c", "formula"),
        ("y = Where(on, x, c)", [-3], "c", "formula"),
        ("y = Mul(x, c)", [32**-0.5], "onnx::Mul_7", "formula"),
        ("r = Reshape(x, at)  y = InstanceNormalization(r, c, x)", [1, 1], "c", "without parameters"),
        ("y = LayerNormalization(x, c)", [1, 1], "val_3", "without parameters"),
        ('y = GRU(x, x, x, "", "", c)', np.zeros((1, 1, 2)), "val_3", "zeros"),
    ],
)
def test_what_is_no_weight_is_left_out_with_its_reason(body, values, name, why):
    assert why in reason(model_of(body, values, name))


@pytest.mark.parametrize(
    ("body", "values", "name"),
    [
        ("t = Transpose(c)  y = MatMul(x, t)", np.tri(4), "val_3"),
        ("y = Softplus(c)", LEARNED, "decay"),
        ("y = Mul(x, c)", [1e-5], "layer_scale"),
        ("y = Mul(x, c)", LEARNED, "onnx::Mul_7"),
        ("y = Mul(x, c)", np.ones((4, 1, 1)), "onnx::Mul_7"),
        ("y = Pow(x, c)", [3], "pool.p"),
        ("y = Gemm(x, x, c)", [0], "onnx::Gemm_7"),
        ("y = Where(on, x, c)", np.zeros(4), "mask_token"),
        ("y = InstanceNormalization(x, c, x)", [1, 1], "norm.scale"),
        ("y = BatchNormalization(x, c, x, x, c)", [1, 1], "bn.running_var"),
        ("a = Mul(x, c)  y = Sin(a)", normal(4), "alpha"),
        ("y = Gather(c, at)", np.sin(ANGLES), "positions.weight"),
        ("q = QuantizeLinear(c, x)  y = DequantizeLinear(q, x)", normal(2), "c"),
    ],
)
def test_a_weight_that_looks_like_a_buffer_is_trained(body, values, name):
    assert reason(model_of(body, values, name)) is None


def test_roles_are_followed_into_functions_and_branches():
    function = f"{LOCAL} Norm (a, m) => (b) {{ b = BatchNormalization(a, a, a, m, a) }}"
    branches = """y = If(on) <then_branch = t () => (float[N] p) { p = local.Norm(x, c) },
                              else_branch = e () => (float[N] q) { q = Identity(x) }>"""
    assert "statistic" in reason(model_of(branches, normal(2), functions=function))


@pytest.mark.parametrize(
    ("kind", "values", "trained"), [("BUFFER", normal(2), False), ("PARAMETER", 2, True)]
)
def test_the_exporters_tag_decides(kind, values, trained):
    model = model_of("y = Mul(x, c)", values)
    key = "pkg.torch.export.ExportedProgram.graph_signature"
    model.graph.metadata_props.add(key=key, value=f"# inputs\np_c: {kind} target='c'\n")
    assert (reason(model) is None) == trained


FROZEN = """g (float[N, 2] x) => (float[N, 2] y) {
    w = Constant<value = float[2, 2] {1, 2, 3, 4}>()  t = Transpose(w)  p = MatMul(x, t)
    b = Constant<value = float[2] {1, 2}>()  h = Add(b, p)
    one = Constant<value = float[1] {1}>()  v = Mul(h, h)  e = Add(v, one)  s = Sqrt(e)  n = Div(h, s)
    gain = Constant<value = float[2] {1, 1}>()  m = Mul(n, gain)
    shift = Constant<value = float[2] {0, 0}>()  z = Add(m, shift)
    mask = Constant<value = float[2] {0, -1e4}>()  masked = Add(p, mask)  a = Softmax(masked)
    scales = Constant<value = float[2] {3, 5}>()  scaled = Mul(a, scales)  y = Add(z, scaled) }"""


def test_constant_nodes_count_only_in_a_weights_place():
    found = constants_that_are_weights(load_model(parse(FROZEN)).model)
    assert [node.outputs[0].name for node in found] == ["w", "b", "gain", "shift"]


def test_constant_ones_are_no_weights_where_the_real_ones_are_initializers():
    model = model_of(
        "ones = Constant<value_floats = [1.0, 1.0]>()  y = LayerNormalization(c, ones)", normal(2)
    )
    assert constants_that_are_weights(load_model(model).model) == []


def test_a_compiled_model_has_the_same_weights():
    once = compile_model(FROZEN)
    assert list(manifest(compile_model(once))["gradients"]) == ["w", "b", "gain", "shift"]
