import pytest
from support import assert_gradients_match, compile_model, count, normal, parse

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.autodiff.registry import RULES, call
from onnx_autodiff.compiler.errors import Unsupported


def test_every_operator_without_a_rule_is_reported_at_once():
    text = """g (bool c, float[2] x) => (float[2] y) { [first] a = local.Mystery(x)  y = If(c) <
        then_branch = yes () => (float[2] r) { [second] r = local.Riddle(a) },
        else_branch = no () => (float[2] s) { s = Neg(a) }> }"""
    with pytest.raises(AutodiffError, match=r"(?s)Mystery.*'first'.*Riddle.*'second'.*'yes'.*--gradient"):
        compile_model(text)


def test_a_function_body_is_inlined_on_the_path_alone():
    norm = "MeanVarianceNormalization<axes=[1]>"
    source = parse(
        f"""g (float[2, 3] x, float[2, 3] z) => (float[2, 3] y)
        {{ a = {norm}(x)  b = {norm}(z)  y = Mul(a, b) }}"""
    )
    model = compile_model(source, wrt="x")
    assert count(model, "MeanVarianceNormalization") == 1
    assert_gradients_match(source, model, {"x": normal(2, 3), "z": normal(2, 3, seed=1)})


def test_an_attribute_that_a_rule_does_not_declare_is_refused():
    with pytest.raises(Unsupported, match="temperature"):
        call(RULES["Softmax"].function, [None, None, "x"], {"temperature": 2.0})
