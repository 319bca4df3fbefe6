import onnx
import pytest
from support import parse

MODEL = """g (float[1, 2] x) => (float[1, 2] y)
<float[2, 2] w = {1, 2, 3, 4}, float[2, 2] val_1 = {1, 3, 2, 4}, float[2] b = {0, 0}>
{ p = MatMul(x, w)  q = Add(p, b)  r = MatMul(q, val_1)  y = Add(r, b) }"""


@pytest.mark.parametrize("command", [["inspect"], ["compile", "-o", "out.onnx", "--no-check"]])
def test_the_advice_can_be_followed(autodiff, command):
    onnx.save(parse(MODEL), "model.onnx")
    before = autodiff(*command, "model.onnx")
    assert "val_1 equals w transposed. To train them as one: --tie w=val_1" in before.out + before.err
    assert "b serves 2 layers. To train them apart: --untie b" in before.out + before.err
    after = autodiff(*command, "model.onnx", "--tie", "w=val_1", "--untie", "b", "--json").json
    assert after["accidents"] == {"copies": {}, "shared": {}}
    assert after["sharing"] == {
        "tied": {"val_1": {"original": "w", "transposed": True}},
        "untied": {"b_1": "b"},
    }
