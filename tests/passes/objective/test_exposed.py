import numpy as np
import pytest
from support import compile_model, names, normal, run

from onnx_autodiff import AutodiffError, check


def test_an_inner_tensor_follows_the_models_outputs_and_changes_no_default(pytestconfig):
    digits, inner = pytestconfig.rootpath / "fixtures/digits.onnx", "/Relu_1_output_0"
    step = compile_model(digits, expose=inner, loss="cross-entropy", optimizer="sgd")
    assert names(step.graph.output)[:3] == ["logits", inner, "loss"]
    found = run(step, {"image": normal(2, 1, 8, 8), "logits_target": np.array([1, 2])})[inner]
    assert (found.shape, found.min()) == ((2, 16, 8, 8), 0)
    assert check(step).status == "passed"


def test_an_unknown_name_is_refused():
    with pytest.raises(AutodiffError, match=r"--expose.*hidden"):
        compile_model("g (float[2] x) => (float[2] y) { hidden = Sin(x)  y = Cos(hidden) }", expose="hiden")
