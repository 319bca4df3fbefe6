import numpy as np
import onnx
import pytest
from support import assert_gradients_match, compile_model, nodes, normal, parse, run

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.engine.ort import Session


def test_a_float16_weight_is_read_through_a_view_and_loads_on_a_stock_session():
    source = parse("g (float16[N, 2] x) => (float16[N, 2] y) { y = MatMul(x, w) }")
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(2, dtype="e"), "w"))
    model = compile_model(source, wrt=["w", "x"])
    assert [node.op_type for node in nodes(model) if "w" in node.input] == ["Reshape"]
    ones = np.ones((1, 2), "e")
    assert run(model, {"x": ones, "y_grad": ones, "w": 3 * np.eye(2, dtype="e")})["x_grad"].tolist() == [
        [3, 3]
    ]


@pytest.mark.parametrize("operands", ["x, w, b", "x, w"])
def test_layer_normalization_is_given_a_bias(operands):
    """onnxruntime 1.17 and 1.18 abort on one without."""
    source = parse(f"""g (float[N, 4] x, float[4] w, float[4] b) => (float[N, 4] y) {{
        y = LayerNormalization({operands}) }}""")
    model = compile_model(source, wrt=["x", "w"])
    norms = [node for node in nodes(model) if node.op_type == "LayerNormalization"]
    assert [len(list(filter(None, node.input))) for node in norms] == [3, 3]
    assert_gradients_match(source, model, {"x": normal(2, 4), "w": normal(4), "b": normal(4)})


def test_a_model_that_is_too_new_for_the_runtime_says_what_to_upgrade():
    with pytest.raises(AutodiffError, match=r"too new for onnxruntime.*Upgrade"):
        Session(parse("g (float x) => (float y) { y = Neg(x) }", ir_version=99).SerializeToString())
