import numpy as np
import onnx
import pytest
from support import LOCAL, compile_model, normal, parse

RIGHT = "z = Sub(input_0, input_0)  up = Greater(input_0, z)  slope = Cast<to=10>(up)"
# Right in float32. In float16, onnxruntime compares an operand that it has not rounded with a rounded result.
MATCHED = "same = Equal(input_0, output_0)  slope = Cast<to=10>(same)"


def half(body, functions="", **weights):
    model = parse(f"g (float16[N, 8] x) => (float16[N, 8] y) {{ {body} }} {functions}")
    arrays = (onnx.numpy_helper.from_array(np.float16(x), name) for name, x in weights.items())
    model.graph.initializer.extend(arrays)
    return model


def with_slope(slope, **keywords):
    ramp = f"{LOCAL} F (a) => (b) {{ zero = Constant<value=float16 {{0}}>()  b = Max(a, zero) }}"
    source = half("m = MatMul(x, w)  a = Add(m, m)  y = local.F(a)", ramp, w=normal(8, 8) / 3)
    gradient = f"""g (float16[N, 8] input_0, float16[N, 8] output_0, float16[N, 8] output_0_grad)
        => (float16[N, 8] input_0_grad) {{ {slope}  input_0_grad = Mul(slope, output_0_grad) }}"""
    return compile_model(source, gradient={"local::F": parse(gradient)}, **keywords)


@pytest.mark.parametrize("keywords", [{}, {"loss": "mse", "optimizer": "adam"}], ids=["gradients", "a step"])
def test_a_fault_of_the_float16_model_alone_fails(examined, keywords):
    assert examined(with_slope(RIGHT, **keywords)).status == "passed"
    report = examined(with_slope(MATCHED, **keywords))
    assert (report.status, "in float16" in report.reason) == ("failed", True), report.reason


def test_a_gradient_that_rounding_swamps_is_not_counted_as_compared(examined):
    source = half("a = Mul(x, w)  b = Mul(a, k)  y = Mul(b, k)", w=np.ones(8), k=np.full(8, 1e-5))
    report = examined(compile_model(source, wrt="w"))
    assert (report.status, report.tensors["w"].verdict) == ("inconclusive", "unchecked")


def test_an_overflow_on_given_inputs_is_inconclusive(examined):
    compiled = compile_model(half("y = Mul(x, w)", w=np.full(8, 1e-3)))
    inputs = {"x": np.full((4, 8), 3e4, "e")}
    assert examined(compiled, inputs).status == "passed"
    report = examined(compiled, inputs | {"y_grad": np.ones((4, 8), "e")})
    assert (report.status, "overflows" in report.reason) == ("inconclusive", True)


def test_rounding_across_kinks_fails_no_deep_model(examined):
    layers = " ".join(f"m{i} = MatMul(h{i}, w{i})  h{i + 1} = Relu(m{i})" for i in range(12))
    weights = {f"w{i}": normal(8, 8, seed=i) / 2 + np.eye(8) / 2 for i in range(12)}
    compiled = compile_model(half(f"h0 = Identity(x)  {layers}  y = Identity(h12)", **weights))
    report = examined(compiled, {"x": normal(400, 8)})
    assert (report.status, report.compared) == ("passed", 12), report.reason
