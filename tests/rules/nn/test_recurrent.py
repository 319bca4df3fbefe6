import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from releases import needs_recent
from sampling import Sample
from support import assert_gradients_match, compile_model, gradients, normal, parse, run

from onnx_autodiff import AutodiffError

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, attributes, lengths=(3, 0, 2)):
    passes, width = 1 + ("bidirectional" in attributes), 2 * GATES[op]
    return Sample(
        f"y, yh = {op}<hidden_size=2, {attributes}>(x, w, r, b, n, h)",
        x=normal(3, 3, 2),
        w=normal(passes, width, 2) / 2,
        r=normal(passes, width, 2, seed=1) / 2,
        b=normal(passes, 2 * width) / 2,
        n=np.array(lengths, np.int32),
        h=normal(passes, 3, 2),
    )


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        *((op, "clip=0.6") for op in GATES),
        ("RNN", 'direction="bidirectional", activations=["LeakyRelu", "ThresholdedRelu"]'),
        ("RNN", 'direction="bidirectional", activations=["Relu", "Elu"], activation_alpha=[0.4, 0.9]'),
        ("GRU", 'activations=["HardSigmoid", "Elu"]'),
        ("GRU", 'activations=["Softsign", "Softplus"], linear_before_reset=1'),
        (
            "LSTM",
            'activations=["Affine", "LeakyRelu", "ScaledTanh"], '
            "activation_alpha=[0.3, 0.2, 0.8], activation_beta=[0.5, 0.7]",
        ),
    ],
)
def test_activations_and_clipping_follow_onnxruntime(op, attributes):
    if op == "RNN":
        needs_recent("an RNN's activations and empty sequences")
    sample = layer(op, attributes)
    source = sample.model(dynamic=False)
    assert_gradients_match(source, compile_model(source, wrt=sample.wrt), sample.values, step=0.001)


def test_padding_may_hold_nan():
    sample = layer("LSTM", 'direction="bidirectional"')
    model = compile_model(sample.model(dynamic=True), wrt=sample.wrt, of="yh")
    seeds, dirty = {"yh": normal(2, 3, 2)}, sample.values["x"].copy()
    dirty[:, 1] = dirty[2, 2] = np.nan
    clean = gradients(model, sample.values, seeds)
    for name, got in gradients(model, sample.values | {"x": dirty}, seeds).items():
        np.testing.assert_array_equal(got, clean[name])


def test_batch_first_layout_follows_the_reference():
    needs_recent("the reference's batch-first LSTM")
    source = parse("""g (float[4, 3, 5] x, float[1, 8, 5] w, float[1, 8, 2] r)
        => (float[4, 3, 1, 2] y, float[4, 1, 2] h) { y, h = LSTM<hidden_size=2, layout=1>(x, w, r) }""")
    feeds = {"x": normal(4, 3, 5), "w": normal(1, 8, 5), "r": normal(1, 8, 2)}
    got = run(compile_model(source, of="h"), feeds | {"h_grad": normal(4, 1, 2)})
    for name, want in zip("yh", ReferenceEvaluator(source).run(None, feeds), strict=True):
        np.testing.assert_allclose(got[name], want, atol=1e-5)


def test_dynamic_steps_undo_no_broadcasting():
    sample = layer("LSTM", 'direction="forward"')
    model = compile_model(sample.model(dynamic=True), wrt=sample.wrt)
    inside = {inner.op_type for node in model.graph.node for x in node.attribute for inner in x.g.node}
    assert "Gemm" in inside
    assert "ReduceSum" not in inside


def test_an_unknown_activation_is_refused():
    source = """g (float[4, 3, 2] x, float[1, 2, 2] w) => (float[4, 1, 3, 2] y) {
        y = RNN<hidden_size=2, activations=["Gelu"]>(x, w, w) }"""
    with pytest.raises(AutodiffError, match="'Gelu' is not in the standard"):
        compile_model(source)
