import io
import warnings

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from releases import needs_recent
from support import assert_gradients_match, compile_model, count, gradients, normal, parse, run, served_nodes

CONSTANTS = """int64[1] last = {-1}, int64[1] middle = {1}, int64[3] kept = {0, 4, 1},
    int64[3] across = {0, 1, 4}, float zero = {0}, float one = {1}, float two = {2}, float three = {3},
    float four = {4}, float minus_half = {-0.5}, float small = {0.01}"""
ROOT = "e = Add(v, small)  s = Sqrt(e)"
RSQRT = f"{ROOT}  r = Div(one, s)"
SQUARES = "p = Pow(x, two)  v = ReduceMean(p, last)"
CENTRED = "m = ReduceMean(x, last)  d = Sub(x, m)"
VARIANCE = f"{CENTRED}  p = Pow(d, two)  v = ReduceMean(p, last)"
MOMENTS = f"{CENTRED}  p = Mul(x, x)  q = ReduceMean(p, last)  mm = Mul(m, m)  raw = Sub(q, mm)"
STANDARDISE = f"{VARIANCE}  {ROOT}  unit = Div(d, s)"
AFFINE = "t = Mul(w, unit)  [end] y = Add(t, b)"
LAYER_NORM = f"{STANDARDISE}  {AFFINE}"
RMS_NORM = f"{SQUARES}  {RSQRT}  unit = Mul(x, r)  [end] y = Mul(w, unit)"
# As torch.export writes `x.var(-1, keepdim=True, unbiased=False)`.
VAR = f"""{CENTRED}  m2 = ReduceMean(x, last)  d2 = Sub(x, m2)  p = Mul(d2, d2)
    flat = ReduceMean<keepdims=0>(p, last)  v = Reshape(flat, kept)  {ROOT}  unit = Div(d, s)  {AFFINE}"""
SPELLINGS = {
    "LayerNorm": LAYER_NORM,
    "with rsqrt": f"{VARIANCE}  {RSQRT}  unit = Mul(d, r)  {AFFINE}",
    "with its own variance": VAR,
    "scaled first": f"{VARIANCE}  {ROOT}  t = Mul(w, d)  u = Div(t, s)  [end] y = Add(u, b)",
    "from moments": f"{MOMENTS}  v = Identity(raw)  {ROOT}  unit = Div(d, s)  {AFFINE}",
    "as Flax": f"{MOMENTS}  v = Max(zero, raw)  {RSQRT}  k = Mul(r, w)  t = Mul(d, k)  [end] y = Add(t, b)",
    "as Keras": f"""{VARIANCE.replace("ReduceMean(p, last)", "GlobalAveragePool(p)")}  {RSQRT}  k = Mul(r, w)
        t = Mul(x, k)  n = Neg(m)  nk = Mul(n, k)  shift = Add(nk, b)  [end] y = Add(t, shift)""",
    "over channels": f"{VARIANCE}  {ROOT}  [end] y = Div(d, s)".replace("last", "middle"),
    "RMS norm": RMS_NORM,
    "with a reciprocal": RMS_NORM.replace("Div(one, s)", "Reciprocal(s)"),
    "with a power": f"""{SQUARES}  e = Add(v, small)  r = Pow(e, minus_half)
        t = Mul(w, x)  [end] y = Mul(t, r)""",
    "without a scale": f"{SQUARES}  {RSQRT}  [end] y = Mul(x, r)",
}
NEAR_MISSES = {
    "uncentred squares": LAYER_NORM.replace("Pow(d, two)", "Pow(x, two)"),
    "a variance spread along another axis": VAR.replace("kept", "across"),
    "a variance that drops its axis": SPELLINGS["with a reciprocal"].replace("Mean", "Mean<keepdims=0>"),
    "an unbiased variance": VAR.replace(
        "v = Reshape(flat, kept)", "a = Mul(flat, four)  u = Div(a, three)  v = Reshape(u, kept)"
    ),
    "an epsilon outside the root": f"{VARIANCE}  s = Sqrt(v)  e = Add(s, small)  unit = Div(d, e)  {AFFINE}",
    "no epsilon": LAYER_NORM.replace("small", "zero"),
    "a deviation that is read elsewhere": f"{STANDARDISE}  t = Mul(w, unit)  y = Add(t, b)  z = Neg(s)",
}
FEEDS = {"x": normal(4, 4, 4), "w": normal(4), "b": normal(4, seed=1)}


def model(body, outputs="y"):
    results = ", ".join(f"float[?, ?, ?] {name}" for name in outputs)
    return parse(f"g (float[N, 4, 4] x, float[4] w, float[4] b) => ({results}) <{CONSTANTS}> {{ {body} }}")


def is_by_parts(compiled):
    """Whether the gradient passes through the mean of squares."""
    (mean,) = (node for node in compiled.graph.node if node.input[:1] == ["p"] and "Reduce" in node.op_type)
    return mean.name in served_nodes(compiled)


@pytest.mark.parametrize("body", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_is_differentiated_as_one_operator(body):
    compiled = compile_model(model(body), wrt=list(FEEDS), allow_unused=True)
    assert served_nodes(compiled) - set(FEEDS) == {"end"}
    assert_gradients_match(model(body), compiled, FEEDS)


@pytest.mark.parametrize("name", ["over channels", "without a scale"])
def test_the_second_derivative_through_a_saved_variance(name):
    first = compile_model(model(SPELLINGS[name]), wrt="x")
    feeds = FEEDS | {"y_grad": normal(4, 4, 4, seed=2)}
    assert_gradients_match(first, compile_model(first, wrt=["x", "y_grad"], of="x_grad"), feeds)


@pytest.mark.parametrize("body", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_a_near_miss_is_differentiated_by_its_parts(body):
    source = model(body, "yz" if " z = " in body else "y")
    compiled = compile_model(source, wrt="x")
    assert is_by_parts(compiled)
    assert_gradients_match(source, compiled, FEEDS)


@pytest.mark.parametrize("averaged", ["x", "p"])
def test_a_mean_along_another_axis_leaves_an_rms_norm(averaged):
    source = model(LAYER_NORM.replace(f"Mean({averaged}, last)", f"Mean({averaged}, middle)"))
    compiled = compile_model(source, wrt="x")
    assert count(compiled, "LayerNormalization") == 0
    assert not is_by_parts(compiled)
    assert_gradients_match(source, compiled, FEEDS)


@pytest.mark.parametrize("body", [LAYER_NORM, RMS_NORM])
@pytest.mark.parametrize("inside", ["p", "small"])
def test_a_norm_is_not_skipped_where_something_inside_is_trained(body, inside):
    assert is_by_parts(compile_model(model(body), wrt=["x", inside]))


def test_a_stopped_variance_passes_no_gradient():
    source, seed = model(RMS_NORM), normal(4, 4, 4, seed=2)
    found = gradients(compile_model(source, wrt="x", stop_gradient="v"), FEEDS, {"y": seed})
    assert_allclose(found["x"], seed * run(source, FEEDS)["y"] / FEEDS["x"], rtol=1e-5)


def test_a_cast_through_integers_is_no_copy():
    body = RMS_NORM.replace("p = Pow(x, two)", "i = Cast<to=7>(x)  f = Cast<to=1>(i)  p = Pow(f, two)")
    source, seed = model(body), normal(4, 4, 4, seed=2)
    found = gradients(compile_model(source, wrt="x"), FEEDS, {"y": seed})
    assert_allclose(found["x"], seed * run(source, FEEDS)["y"] / FEEDS["x"], rtol=1e-5)


def test_a_norm_over_an_axis_that_may_be_empty():
    source = parse(f"g (float[N, T] x) => (float[N, T] unit) <{CONSTANTS}> {{ {STANDARDISE} }}")
    compiled = compile_model(source, wrt="x")
    assert_gradients_match(source, compiled, {"x": normal(2, 5)})
    needs_recent("the mean over an empty axis")
    assert gradients(compiled, {"x": normal(3, 0)}, {"unit": normal(3, 0)})["x"].shape == (3, 0)


def normalised(x, dimension, centres):
    x = x - x.mean(dimension, keepdim=True) if centres else x
    return x * (x.pow(2).mean(dimension, keepdim=True) + 1e-6).rsqrt()


# Each as the model of that name computes it.
TORCH_NORMS = {
    "Llama": lambda x, w: w * normalised(x.float(), -1, False).to(x.dtype),
    "T5": lambda x, w: w * (x * (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(w.dtype),
    "Gemma": lambda x, w: (normalised(x.float(), -1, False) * (1 + w.float())).type_as(x),
    "Cohere": lambda x, w: (w.float() * normalised(x.float(), -1, True)).to(x.dtype),
    "ConvNeXt": lambda x, w: w[:, None] * normalised(x.float(), 1, True).to(x.dtype),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", TORCH_NORMS)
def test_exported_norms_agree_with_pytorch_also_on_flat_and_large_rows(name, dtype):
    torch = pytest.importorskip("torch")
    layer = type("Norm", (torch.nn.Module,), {"forward": staticmethod(TORCH_NORMS[name])})()
    # The squares of the last example overflow float16.
    feeds = {"x": normal(3, 4, 4) * np.array([1, 0, 1000])[:, None, None], "w": normal(4)}
    feeds = {key: value.astype(dtype) for key, value in feeds.items()}
    inputs = tuple(torch.tensor(value, requires_grad=True) for value in feeds.values())
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(feeds), "output_names": ["y"]}
        torch.onnx.export(layer, inputs, file := io.BytesIO(), dynamo=False, opset_version=18, **names)
    source = onnx.load_from_string(file.getvalue())
    compiled = compile_model(source, wrt=list(feeds))
    assert served_nodes(compiled).isdisjoint(x.name for x in source.graph.node if x.op_type == "ReduceMean")
    seed = normal(3, 4, 4, seed=1).astype(dtype)
    found = gradients(compiled, feeds, {"y": seed})
    expected = torch.autograd.grad(layer(*inputs), inputs, torch.tensor(seed))
    for got, want in [*zip(found["x"], expected[0].numpy(), strict=True), (found["w"], expected[1].numpy())]:
        assert got.dtype == dtype
        assert_allclose(got, want, rtol=0, atol=8 * np.finfo(dtype).eps * float(np.abs(want).max()))
