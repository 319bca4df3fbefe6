import onnx
import pytest
from support import parse


def test_it_says_what_is_trained_and_why(autodiff):
    found = autodiff("inspect", "model.onnx", "--freeze", "b", "--json").json
    assert [(x["name"], x["trained"], x["reason"]) for x in found["weights"]] == [
        ("w", True, "a weight of MatMul"),
        ("b", False, "frozen"),
        ("scale", False, "a rank-0 constant"),
    ]
    assert found["inputs"] == [{"name": "x", "alias": None, "type": "float", "shape": ["N", 2]}]
    assert found["obstacles"] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { [opener] y = local.Odd(x, w) }", "'opener'"),
        (
            "g (float[2] x) => (int64[1] y) <float[2] w = {1, 2}> { a = Mul(x, w)  y = ArgMax(a) }",
            "no float output",
        ),
    ],
)
def test_a_model_that_does_not_compile_is_still_described(autodiff, text, cause):
    onnx.save(parse(text), "model.onnx")
    done = autodiff("inspect", "model.onnx")
    assert done.status == 0
    assert cause in done.out
    assert "  w  float[2]" in done.out


def test_a_name_that_matches_nothing_is_an_error(autodiff):
    assert autodiff("inspect", "model.onnx", "--wrt", "nowhere").status == 1


def test_a_weight_that_is_trained_in_doubt_is_named(autodiff):
    text = "g (float[2] x) => (float[2] y) <float[2] c = {0.31, 0.77}> { h = Tanh(x)  y = Mul(h, c) }"
    onnx.save(parse(text), "model.onnx")
    inspected = autodiff("inspect", "model.onnx", "--json").json
    compiled = autodiff("model.onnx", "-o", "t.onnx", "--no-check", "--json")
    doubt = "it is in no layer, and may be a constant"
    assert (inspected["weights"][0]["doubt"], compiled.json["doubtful"]) == (doubt, {"c": doubt})
    assert f"{doubt}: c" in compiled.err
    assert doubt in autodiff("inspect", "model.onnx").out
    assert doubt not in autodiff("inspect", "model.onnx", "--wrt", "c").out
