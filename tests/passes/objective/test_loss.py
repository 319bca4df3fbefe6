import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_model, f32, manifest, names, normal, parse, run

from onnx_autodiff import AutodiffError, differentiate
from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.forward.program import forward_program
from onnx_autodiff.passes.objective.loss import attach_losses

ONE = "g (float[N, 3] x) => (float[N, 3] y) { hidden = Neg(x)  y = Neg(hidden) }"
TWO = "g (float[N, 3] x) => (float[N, 3] a, float[N, 3] b) { a = Neg(x)  b = Identity(x) }"
TOKENS = "g (float[N, T, 2] x, int64[N, T] {}) => (float[N, T, 2] y) {{ y = Identity(x) }}"
X, T = normal(4, 3), normal(4, 3, seed=1)


def dims(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


def test_the_interface_and_the_manifest():
    model = compile_model(ONE, loss="cross-entropy")
    assert (names(model.graph.input), names(model.graph.output)) == (
        ["x", "y_target"],
        ["y", "loss", "x_grad"],
    )
    assert (dims(model.graph.input[1]), dims(model.graph.output[1])) == (["N"], [])
    listed = manifest(model)
    assert (listed["seeds"], listed["targets"], listed["loss"]) == ({}, {"y": "y_target"}, "loss")
    expected = {"loss": "cross-entropy", "of": "y", "classes": 3, "axis": 1, "ignore_index": -100}
    assert listed["losses"]["y_target"].items() >= expected.items()


def test_names_that_are_taken_get_a_number():
    text = "g (float[2] x, float[2] loss_target) => (float[2] loss) { loss = Mul(x, loss_target) }"
    listed = manifest(compile_model(text, loss="mse"))
    assert (listed["loss"], listed["targets"]) == ("loss_1", {"loss": "loss_target_1"})


@pytest.mark.parametrize("keywords", [{}, {"wrt": "*"}])
def test_a_target_is_not_differentiated_unless_named(keywords):
    assert list(manifest(compile_model(ONE, loss="mse", **keywords))["gradients"]) == ["x"]


@pytest.mark.parametrize(
    "keywords", [{"loss": "mse,of=hidden"}, {"loss": "mse,of=hid*"}, {"loss": "mse", "of": "hidden"}]
)
def test_a_loss_on_an_inner_tensor(keywords):
    results = run(compile_model(ONE, **keywords), {"x": X, "hidden_target": T})
    assert_allclose(results["x_grad"], 2 * (X + T) / X.size, rtol=1e-5)


def test_an_of_that_no_loss_reads_is_reported():
    with pytest.warns(UserWarning, match="--of has no effect"):
        differentiate(parse(ONE), loss="mse,of=y", of="hidden")


def test_two_losses_on_one_tensor_share_a_target_where_they_can():
    model = compile_model(ONE, loss=["mse", "l1,scale=0.5", "nll,reduction=sum"])
    assert names(model.graph.input) == ["x", "y_target", "y_target_1"]
    results = run(model, {"x": X, "y_target": T, "y_target_1": np.zeros(4, np.int64)})
    want = np.mean((X - T) ** 2) + np.abs(X - T).mean() / 2 - X[:, 0].sum()
    assert_allclose(results["loss"], want, rtol=1e-5)


@pytest.mark.parametrize("shape", [(1, 3), (4, 1), (3, 4), (12, 1)])
def test_a_target_of_another_shape_does_not_broadcast(shape):
    model = compile_model("g (float[N, C] x) => (float[N, C] y) { y = Neg(x) }", loss="mse")
    with pytest.raises(Exception, match="y_target/has_the_wrong_shape"):
        run(model, {"x": X, "y_target": normal(*shape)})


def test_a_size_without_a_name_needs_no_run_time_unbroadcasting():
    model = compile_model("g (float[N] x) => (float[M] y) { y = Concat<axis=0>(x, x) }", loss="mse")
    assert not {"Compress", "NonZero"} & {node.op_type for node in model.graph.node}
    assert_allclose(run(model, {"x": f32(1), "y_target": f32(0, 3)})["x_grad"], [-1])


@pytest.mark.parametrize(
    ("mask", "keys", "shares"),
    [
        ("attention_mask", "pool=mean", [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 0]]),
        ("attention_mask", "pool=first", [[1, 0, 0], [0, 1, 0], [0, 0, 0]]),
        ("keep", "pool=mean,mask=keep", [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 0]]),
        ("attention_mask", "pool=mean,mask=none", [[1 / 3] * 3] * 3),
        ("other", "pool=first", [[1, 0, 0]] * 3),
    ],
)
def test_pooling_honours_the_mask(mask, keys, shares):
    x, target, shares = normal(3, 3, 2), normal(3, 2), np.array(shares)[..., None]
    model = compile_model(TOKENS.format(mask), loss=f"mse,reduction=sum,{keys}")
    results = run(model, {"x": x, mask: np.array([[1, 1, 0], [0, 1, 1], [0, 0, 0]]), "y_target": target})
    error = (x * shares).sum(1) - target
    assert_allclose(results["loss"], np.sum(error**2), rtol=1e-5)
    assert_allclose(results["x_grad"], 2 * error[:, None] * shares, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "target", "want"),
    [
        ("cross-entropy,weight=1:2:0.5", np.array([0, 1, -100]), [1, 2, 3]),
        ("cross-entropy,soft", f32([1, 0, 0], [0, 1, 0], [0, 0, 1]), [2, 3, 3]),
        ("bce-with-logits", f32([1, 0, 0], [0, 1, 0], [0, 0, 1]), [7, 9, 9]),
    ],
)
def test_the_scalars_for_validation(loss, target, want):
    source = load_model(parse(ONE))
    attached = attach_losses(forward_program(source, Options.parse(loss=loss)))
    scalars = [*attached.accuracy[0], attached.terms[0].count]
    source.model.graph.outputs.extend(declare(x, facts_of(x)) for x in dict.fromkeys(scalars))
    results = run(
        to_proto(source.model), {"x": f32([1, -1, -1], [1, -1, -1], [-1, -1, 1]), "y_target": target}
    )
    assert [results[x.name] for x in scalars] == want


@pytest.mark.parametrize("examples", [1, 3])
def test_a_tensor_whose_batch_axis_may_be_squeezed_away(examples):
    text = "g (float[N, 1] x) => (float y) { z = Squeeze(x)  y = Sigmoid(z) }"
    model, x = compile_model(text, loss="bce-with-logits"), normal(examples, 1)
    results = run(model, {"x": x, "y_target": np.ones(examples, np.float32)})
    assert manifest(model)["targets"] == {"y": "y_target"}
    assert_allclose(results["loss"], np.logaddexp(0, -x).mean(), rtol=1e-5)
    assert_allclose(results["x_grad"], -1 / (1 + np.exp(x)) / examples, rtol=1e-5)


def test_a_model_with_a_loss_compiles_again():
    again = compile_model(compile_model(ONE, loss="mse,reduction=sum"), wrt="x", of="x_grad")
    listed = manifest(again)
    results = run(again, {"x": X, "y_target": T, listed["seeds"]["x_grad"]: T})
    assert_allclose(results[listed["gradients"]["x"]], 2 * T)


@pytest.mark.parametrize(
    ("text", "loss", "error", "message"),
    [
        (ONE, "crossentropy", UsageError, "Did you mean 'cross-entropy'"),
        (ONE, "mse,delta=1", UsageError, "no key 'delta'"),
        (ONE, "mse,reduction=max", UsageError, "one of mean, sum, none"),
        (ONE, ["mse,reduction=none", "l1"], UsageError, "excludes other losses"),
        (ONE, "mse,pool=max", UsageError, "mean, first, last"),
        (ONE, "mse,mask=z", AutodiffError, "matches no tensor"),
        (ONE, "huber,delta=0", UsageError, "above 0"),
        (ONE, "cross-entropy,label_smoothing=2", UsageError, "between 0 and 1"),
        (ONE, "cross-entropy,soft,shift", UsageError, "exclude soft"),
        (ONE, "cross-entropy,weight=1;2", UsageError, "weight=1:2:0.5"),
        (ONE, "cross-entropy,weight=1:2", AutodiffError, "2 numbers for 3 classes"),
        (ONE, "cross-entropy,axis=2", AutodiffError, "no axis 2"),
        (ONE, "ctc", AutodiffError, "batch, frames, classes"),
        (ONE, "mse,of=hiden", AutodiffError, r"Did you mean 'hidden'\?$"),
        (TWO, "mse", AutodiffError, "'a', 'b'. Name one tensor with of=NAME"),
        (TOKENS.format("ids"), "mse,of=ids", AutodiffError, "Name a float tensor"),
        (TOKENS.format("ids"), "ctc,blank=2", AutodiffError, "no class"),
        (TOKENS.format("padding_mask"), "mse,pool=mean", AutodiffError, "mask=padding_mask"),
        (TOKENS.format("ids"), "mse,pool=mean,mask=x", AutodiffError, "one mask of shape"),
        (ONE.replace("3", "1"), "cross-entropy", AutodiffError, "bce-with-logits"),
    ],
)
def test_mistakes_are_explained(text, loss, error, message):
    with pytest.raises(error, match=message):
        compile_model(text, loss=loss)
