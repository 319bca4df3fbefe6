import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_model, manifest, normal, parse, run
from weights import with_weights

from onnx_autodiff import AutodiffError, check, differentiate
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.forward.program import forward_program
from onnx_autodiff.passes.objective.loss import attach_losses

VECTORS = "g (float[N, 5] x) => (float[N, 5] y) { y = Identity(x) }"
TOKENS = """g (float[N, T, 5] x, int64[N, T] attention_mask)
=> (float[N, T, 5] other, float[N, T, 5] last_hidden_state) { other = Neg(x)  last_hidden_state = Sin(x) }"""
MASK = np.array([[1, 1, 0], [0, 1, 1], [1, 1, 1], [0, 1, 0]])


def cosines(x, groups):
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    return unit[: len(x) // groups] @ unit[len(x) // groups :].T


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def expected(x, groups=2, temperature=0.05):
    return -np.diagonal(log_softmax(cosines(x.astype(float), groups) / temperature)).mean()


def measured(text, loss, feeds):
    """The scores of a loss, then its right and its counted labels if it has those."""
    source = load_model(parse(text))
    attached = attach_losses(forward_program(source, Options.parse(loss=loss)))
    values = [*attached.scores, *(x for pair in attached.accuracy for x in pair)]
    source.model.graph.outputs[:] = [declare(x, facts_of(x)) for x in values]
    return list(run(to_proto(source.model), feeds).values())


@pytest.mark.parametrize("negatives", [0, 1, 3])
def test_the_loss_its_scores_and_its_accuracy(negatives):
    groups, loss = 2 + negatives, f"contrastive,negatives={negatives},temperature=0.2"
    x = normal(4 * groups, 5)
    x[4:6] = 2 * x[:2]
    model = compile_model(VECTORS, loss=loss)
    assert (len(model.graph.input), manifest(model)["targets"]) == (1, {})
    assert_allclose(run(model, {"x": x})["loss"], expected(x, groups, 0.2), rtol=1e-5)
    scores, right, counted = measured(VECTORS, loss, {"x": x})
    assert_allclose(scores, cosines(x, groups), atol=1e-6)
    assert (right, counted) == ((cosines(x, groups).argmax(1) == np.arange(4)).sum(), 4)


@pytest.mark.parametrize(("key", "pick"), [("", slice(None)), (",pool=first", [0]), (",pool=last", [-1])])
def test_token_states_are_pooled_whichever_side_is_padded(key, pick):
    x = normal(4, 3, 5)
    pooled = np.array([tokens[kept > 0][pick].mean(0) for tokens, kept in zip(np.sin(x), MASK, strict=True)])
    feeds = {"x": x, "attention_mask": MASK}
    assert_allclose(
        run(compile_model(TOKENS, loss=f"contrastive{key}"), feeds)["loss"], expected(pooled), 1e-4
    )
    loss = f"mse,of=last_hidden_state{key or ',pool=mean'}"
    assert_allclose(
        measured(TOKENS, loss, feeds | {"last_hidden_state_target": pooled})[0], pooled, atol=1e-6
    )


def test_a_sentence_embedding_comes_before_the_tokens():
    text = """g (float[N, 3, 5] x) => (float[N, 3, 5] token_embeddings, float[N, 15] sentence_embedding)
    { token_embeddings = Sin(x)  sentence_embedding = Flatten(x) }"""
    with pytest.warns(UserWarning, match="pool=first has no effect"):
        model = differentiate(parse(text), loss="contrastive,pool=first")
    x = normal(4, 3, 5)
    assert_allclose(run(model, {"x": x})["loss"], expected(x.reshape(4, 15)), rtol=1e-4)


@pytest.mark.parametrize(
    ("loss", "target"), [("cross-entropy", np.arange(3)), ("bce-with-logits", normal(3, 5))]
)
def test_the_scores_of_a_class_loss_are_log_probabilities(loss, target):
    x = normal(3, 5)
    wanted = log_softmax(x) if loss == "cross-entropy" else -np.logaddexp(0, -x)
    assert_allclose(measured(VECTORS, loss, {"x": x, "y_target": target})[0], wanted, atol=1e-6)


@pytest.mark.parametrize("rows", [1, 2, 4, 5])
def test_a_batch_that_does_not_divide_stops_the_run(rows):
    with pytest.raises(Exception, match="batch_is_no_multiple_of_3"):
        run(compile_model(VECTORS, loss="contrastive,negatives=1"), {"x": normal(rows, 5)})


def test_zero_vectors_in_float16_give_finite_gradients():
    x = normal(4, 5).astype(np.float16) * 200
    x[3] = 0
    results = run(compile_model(VECTORS.replace("float", "float16"), loss="contrastive"), {"x": x})
    assert np.isfinite(results["loss"])
    assert np.isfinite(results["x_grad"][:3]).all()


def test_the_check_makes_up_whole_groups():
    source = with_weights("g (float[N, 5] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=(5, 3))
    report = check(compile_model(source, loss="contrastive,negatives=5", optimizer="adamw"))
    assert (report.status, report.not_compared) == ("passed", [])


@pytest.mark.parametrize(
    ("shape", "keys", "message"),
    [
        ("3, 5", "", "2 equal groups"),
        ("N", "", "needs .batch, width"),
        ("N, 3, 4, 4", "", "needs .batch, width"),
        ("N, 5", ",mask=x", "pooled already"),
        ("N, 5", ",temperature=0", "above 0"),
        ("N, 5", ",negatives=-1", "from 0 to"),
    ],
)
def test_refusals(shape, keys, message):
    with pytest.raises(AutodiffError, match=message):
        compile_model(VECTORS.replace("N, 5", shape), loss=f"contrastive{keys}")
