import numpy as np
import onnx
import pytest
from support import LOCAL, compile_model, count, f32, gradients, parse

from onnx_autodiff import AutodiffError, check

CUBE = f"""g (float[2] x) => (float[2] y) {{ y = local.Cube(x) }}
    {LOCAL} Cube (a) => (b) {{ square = Mul(a, a)  b = Mul(square, a) }}"""


def backward(inputs="float[2] input_0, float[2] output_0_grad", output="float[2] input_0_grad", opset=18):
    first, name = inputs.split(",")[0].split()[1], output.split()[1]
    body = f"scaled = Mul({first}, k)  {name} = Mul(scaled, {inputs.split()[-1]})"
    return parse(f"g ({inputs}) => ({output}) <float k = {{5}}> {{ {body} }}", opset)


def found(source, gradient):
    return gradients(compile_model(source, gradient=gradient), {"x": f32(1, 2)}, {"y": f32(1, 1)})["x"]


def test_it_is_used_as_it_is_for_a_function_or_an_operator():
    np.testing.assert_array_equal(found(CUBE, {"local::Cube": backward(opset=11)}), [5, 10])
    from_output = backward("float[N] output_0, float[N] output_0_grad")
    negated = "g (float[2] x) => (float[2] y) { y = Neg(x) }"
    np.testing.assert_array_equal(found(negated, {"ai.onnx::Neg": from_output}), [-5, -10])


def test_an_unknown_operator_takes_its_types_from_the_supplied_graph():
    text = "g (float[2] x) => (float[2] y) { h = local.Mystery(x)  y = Tanh(h) }"
    assert count(compile_model(text, gradient={"local::Mystery": backward()}), "Mystery") == 1


def test_nothing_beneath_the_function_is_examined():
    source = parse(CUBE)
    source.functions[0].node[0].metadata_props.add(key="autodiff.modifies", value="0")
    np.testing.assert_array_equal(found(source, {"local::Cube": backward()}), [5, 10])


def test_a_sealed_function_needs_one():
    source = parse(CUBE)
    source.functions[0].metadata_props.add(key="autodiff.recursive", value="false")
    with pytest.raises(AutodiffError, match=r"local::Cube.*--gradient"):
        compile_model(source)


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        ({"local::Cub": backward()}, "Did you mean 'local::Cube'"),
        ({"local::Cube": backward("float[2] x, float[2] output_0_grad")}, "the input 'x'"),
        ({"local::Cube": backward("float[2] input_1, float[2] output_0_grad")}, "no input 1"),
        ({"local::Cube": backward("float[2] input_0, float[2] output_0")}, "takes no output_0_grad"),
        ({"local::Cube": backward("float[3] input_0, float[3] output_0_grad")}, r"input_0 as float\[3\]"),
        ({"local::Cube": backward(output="float[2] slope")}, "the output 'slope'"),
        ("local::Cube=absent.onnx", "absent.onnx"),
        ("local::Cube", "DOMAIN::NAME=FILE"),
    ],
)
def test_bad_wiring_is_refused(gradient, message):
    with pytest.raises(AutodiffError, match=message):
        compile_model(CUBE, gradient=gradient)


TWO_PATHS = """g (float[2] x, float[2] z) => (float[2] y) {
    [flip] h = Identity(x)  k = Identity(z)  p = Mul(h, k)  y = Sin(p) }"""
REVERSAL = parse(
    "g (float[N] output_0_grad) => (float[N] input_0_grad) { input_0_grad = Neg(output_0_grad) }"
)


@pytest.mark.parametrize("name", ["flip", "h"])
def test_one_node_is_named_by_itself_or_by_its_output(name):
    model, feeds = compile_model(TWO_PATHS, gradient={name: REVERSAL}), {"x": f32(1, 2), "z": f32(3, 0)}
    got = gradients(model, feeds, {"y": f32(1, 1)})
    np.testing.assert_allclose([got["x"], got["z"]], np.cos([3, 0]) * [[-3, 0], [1, 2]], rtol=1e-6)
    assert check(model).tensors["x"].verdict == "failed"


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_an_inexact_one_exempts_only_what_lies_behind_it(mode, tmp_path):
    onnx.save(REVERSAL, tmp_path / "flip.onnx")
    report = check(compile_model(TWO_PATHS, gradient=f"flip={tmp_path}/flip.onnx,exact=false", mode=mode))
    assert {name: x.verdict for name, x in report.tensors.items()} == {"x": "estimated", "z": "passed"}


def test_forward_mode_refuses_one_that_is_not_linear():
    squash = parse(
        "g (float[N] output_0_grad) => (float[N] input_0_grad) { input_0_grad = Tanh(output_0_grad) }"
    )
    with pytest.raises(AutodiffError, match="not linear in the seed"):
        compile_model(TWO_PATHS, gradient={"flip,exact=false": squash}, mode="forward")
