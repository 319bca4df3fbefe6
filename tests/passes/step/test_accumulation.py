import numpy as np
import pytest
from support import LOCAL, compile_model, count, manifest, names, normal
from weights import with_weights

from onnx_autodiff import Trainer

HEADS = """g ({0}[N, 4] x) => ({0}[N, 3] y, {0}[N, 3] z)
    {{ p = MatMul(x, w)  h = Tanh(p)  y = MatMul(h, u)  z = Sin(h) }}"""
NESTED = f"""g (float[N, 4] x) => (float[N, 3] y, float[N, 3] z) <int64 two = {{2}}> {{
    p = local.F(x, w)
    z = Loop(two, , p) <body = b (int64 i, bool c, float[N, 3] a) => (bool d, float[N, 3] e)
        {{ d = Identity(c)  e = local.F(a, u) }}>
    y = Neg(z) }}
{LOCAL} F (a, b) => (c) {{ p = MatMul(a, b)  c = Sin(p) }}"""
DATA = {"x": normal(7, 4), "y_target": np.array([-100, -100, 0, -100, 2, 1, 0]), "z_target": normal(7, 3)}
# The first counts no label.
RUNS = slice(0, 2), slice(2, 3), slice(3, 7)
LABELS, FLOATS = "cross-entropy,of=y", "mse,of=z,scale=3"


def heads(dtype="float32"):
    weights = {"w": normal(4, 3).astype(dtype), "u": normal(3, 3).astype(dtype)}
    return with_weights(HEADS.format(dtype.removesuffix("32")), **weights)


def trained(source, data, runs, **keywords):
    """The state after two windows."""
    model = compile_model(source, accumulate=len(runs), **{"optimizer": "sgd,lr=0.3,momentum=0.9"} | keywords)
    trainer = Trainer(model, threads=1)
    for rows in runs * 2:
        trainer.step({name: x[rows] for name, x in data.items() if name in names(model.graph.input)})
    return dict(trainer.state)


def assert_like_one_batch(source, data=DATA, tolerance=2e-6, **keywords):
    whole, pieces = (trained(source, data, runs, **keywords) for runs in ((slice(None),), RUNS))
    assert whole["step"] == 2
    for name, want in whole.items():
        np.testing.assert_allclose(pieces[name], want, atol=tolerance, rtol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    "keywords",
    [
        {"loss": FLOATS},
        {"loss": f"{LABELS},weight=1:2:5", "clip_norm": 0.1},
        {"loss": [LABELS, FLOATS, "l1,of=z"], "clip_norm": 0.5},
    ],
    ids=str,
)
def test_unequal_runs_train_like_one_batch(keywords):
    assert_like_one_batch(heads(), **keywords)


@pytest.mark.parametrize("stitch", ["safe-add-fwd-outputs", "recompute-all-non-inputs"])
def test_several_counts_through_calls_and_loops(stitch):
    source = with_weights(NESTED, w=(4, 3), u=(3, 3))
    assert_like_one_batch(source, tolerance=2e-5, loss=[LABELS, FLOATS], stitch=stitch)


def test_several_counts_under_a_loss_scale():
    assert_like_one_batch(heads("float16"), tolerance=4e-3, loss=[LABELS, FLOATS], optimizer="sgd,lr=0.3")


def test_a_sparse_embedding():
    source = with_weights("g (int64[N] x) => (float[N, 3] y) { y = Gather(table, x) }", table=(5000, 3))
    assert_like_one_batch(source, DATA | {"x": np.array([1, 2, 9, 9, 9, 4000, 2])}, loss=LABELS)
    assert manifest(compile_model(source, loss=LABELS, optimizer="sgd", accumulate=3))["sparse"]


def test_a_sum_takes_the_mean_gradient_of_its_runs_beside_a_mean():
    pieces = trained(heads(), DATA, RUNS, loss=[LABELS, "mse,of=z,reduction=sum,scale=0.3"])
    whole = trained(heads(), DATA, (slice(None),), loss=[LABELS, "mse,of=z,reduction=sum,scale=0.1"])
    np.testing.assert_allclose(pieces["w"], whole["w"], atol=2e-6)


def test_proportional_counts_share_one_backward_pass():
    def products(*loss):
        model = compile_model(heads(), loss=loss, optimizer="sgd", accumulate=2)
        return count(model, "Gemm") + count(model, "MatMul")

    assert products("mse,of=y", "cosine,of=z") == products("mse,of=y") < products(LABELS, FLOATS)
