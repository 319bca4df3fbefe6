import numpy as np
import pytest
from support import compile_model

from onnx_autodiff.runtime.check.gradcheck import Request, gradcheck
from onnx_autodiff.runtime.check.inputs.targets import synthesise

TOKENS = """g (float[N, T, 3] x, int64[N, T] attention_mask) => (float[N, T, 3] y) <float[3] w = {1, 2, -1}>
    { scaled = Mul(x, w)  y = Tanh(scaled) }"""
# No name says how long this output is, or how many classes it has.
DOUBLED = """g (float[N, C] x) => (float[M, K] y)
    { tall = Concat<axis=0>(x, x)  wide = Concat<axis=1>(tall, tall)  y = Sin(wide) }"""


def report_on(model, scratch):
    return gradcheck(Request(model, None, None, None, False), scratch, lambda *_: None)


@pytest.mark.parametrize(
    ("text", "loss"),
    [
        (TOKENS, ["l1", "huber", "bce-with-logits"]),
        (TOKENS, ["mse", "kl-div,logits"]),
        (TOKENS, "kl-div,log_target,axis=1"),
        (TOKENS, "cosine,pool=mean"),
        (TOKENS, "cross-entropy,shift,label_smoothing=0.1,weight=1:2:3"),
        (TOKENS, "cross-entropy,soft,pool=first"),
        (TOKENS, "ctc,blank=2,input_lengths=frames"),
        (DOUBLED, "cross-entropy"),
        (DOUBLED, "mse"),
    ],
)
def test_a_model_with_a_loss_passes_on_synthetic_targets(text, loss, tmp_path):
    report = report_on(compile_model(text, loss=loss), tmp_path)
    assert report.status == "passed", report.reason
    assert all(result.error is not None for result in report.tensors.values())


def test_labels_are_in_range_and_some_are_ignored():
    entry = {"of": "y", "axes": [0, 2], "holds": "classes", "axis": 1, "ignore_index": 255}
    labels = synthesise({"t": entry}, {"t": np.zeros(1, np.int64)}, {"y": np.zeros((4, 3, 9))})["t"]
    assert (labels.shape, set(labels.flat)) == ((4, 9), {0, 1, 2, 255})
