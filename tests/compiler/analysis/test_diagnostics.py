import gc

import onnx
import pytest
from support import parse

from onnx_autodiff import AutodiffError, differentiate
from onnx_autodiff.compiler.autodiff.registry import RULES, Rule
from onnx_autodiff.passes import stages

SINE = "g (float[2] x) => (float[2] y) { y = Sin(x) }"


@pytest.fixture
def tripping_pass(monkeypatch):
    monkeypatch.setattr(stages, "lower", lambda *_: [][0])


def test_a_rule_that_fails_names_its_node():
    model = parse("""g (float[1, 1, 4, 4] x, float[1, 1, 2, 2] w) => (float[1, 1, 3, 3] y)
        { y = Conv<strides=[1]>(x, w) }""")
    with pytest.raises(AutodiffError, match=r"node 'Conv_0' \(Conv\) in graph 'g': it is malformed"):
        differentiate(model)


@pytest.mark.usefixtures("tripping_pass")
def test_a_pass_that_fails_names_the_node_that_onnx_rejects():
    model = parse("g (float[2] x) => (float[2] y) { s = Sin(x)  y = Softmax<axis=3>(s) }")
    with pytest.raises(AutodiffError, match=r"node 'Softmax_1' .* is malformed: .*axis"):
        differentiate(model)


@pytest.mark.usefixtures("tripping_pass")
def test_a_bug_is_not_blamed_on_a_sound_model_and_leaves_the_collector_running():
    with pytest.raises(IndexError):
        differentiate(parse(SINE))
    assert gc.isenabled()


def test_a_tensor_attribute_without_its_tensor_is_refused():
    model = parse(SINE)
    constant = model.graph.node.add(op_type="Constant", output=["c"])
    constant.attribute.add(name="value", type=onnx.AttributeProto.TENSOR)
    with pytest.raises(AutodiffError, match="'value' without a value"):
        differentiate(model)


def test_a_bug_in_a_rule_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setitem(RULES, "Sin", Rule(lambda s, g, x: [][0]))
    with pytest.raises(
        AutodiffError, match=r"rule for it failed .*IndexError.* bug in onnx-autodiff"
    ) as failure:
        differentiate(parse(SINE))
    assert "Correct the model" not in str(failure.value)
