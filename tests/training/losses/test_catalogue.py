import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import compile_model, count, f32, normal, parse, run

torch = pytest.importorskip("torch")
F = torch.nn.functional

X, T = 2 * normal(6, 3), normal(6, 3, seed=1)
MAPS, TOKENS = normal(2, 3, 4, 5), normal(2, 5, 3)
LABELS = np.array([0, 2, -100, 1, 1, -100])
PIXELS = np.random.default_rng(0).choice([0, 1, 2, 255], (2, 4, 5))
WORDS = np.array([[1, 0, 2, 2, -100], [0, 1, -100, 1, 2]])
SHARES = np.exp(T) / np.exp(T).sum(1, keepdims=True)
SPARSE = np.float32([[0, 0.25, 0.75], [1, 0, 0]] * 3)
WEIGHTS = torch.tensor([1, 2, 0.5], dtype=torch.float64)


def model(x, dynamic=True, body="y = Identity(x)"):
    kind = {"float32": "float", "float64": "double", "float16": "float16"}[x.dtype.name]
    dims = ", ".join(f"d{axis}" if dynamic else str(size) for axis, size in enumerate(x.shape))
    return f"g ({kind}[{dims}] x) => ({kind}[{dims}] y) {{ {body} }}"


def ours(loss, x, target, **keywords):
    results = run(compile_model(model(x, **keywords), loss=loss), {"x": x, "y_target": target})
    return results["loss"], results["x_grad"]


def theirs(formula, x, target):
    leaf, given = torch.tensor(x, dtype=torch.float64, requires_grad=True), torch.tensor(target)
    loss = formula(leaf, given.double() if given.is_floating_point() else given)
    loss.backward()
    return loss.item(), leaf.grad.numpy()


def assert_agree(got, want, rtol=1e-5, atol=1e-6):
    for a, b in zip(got, want, strict=True):
        assert_allclose(a, b, rtol=rtol, atol=atol, equal_nan=False)


def with_keys(function, **keys):
    return functools.partial(function, **keys)


def shifted(x, t):
    return F.cross_entropy(x[:, :-1].flatten(0, 1), t[:, 1:].flatten())


BCE = F.binary_cross_entropy_with_logits
CASES = {
    "mse": (X, T, F.mse_loss),
    "mse,reduction=sum,scale=0.5": (X, T, lambda x, t: F.mse_loss(x, t, reduction="sum") / 2),
    "l1": (X, np.where(T > 0, X, T), F.l1_loss),
    "huber": (X, T, F.huber_loss),
    "huber,delta=2.5": (X, T, with_keys(F.huber_loss, delta=2.5)),
    "cosine": (X, T, lambda x, t: F.cosine_embedding_loss(x, t, torch.ones(6))),
    "cosine,axis=0": (X, T, lambda x, t: F.cosine_embedding_loss(x.T, t.T, torch.ones(3))),
    "cross-entropy": (X, LABELS, F.cross_entropy),
    "cross-entropy,reduction=sum": (X, LABELS, with_keys(F.cross_entropy, reduction="sum")),
    "cross-entropy,ignore_index=1": (X, LABELS % 3, with_keys(F.cross_entropy, ignore_index=1)),
    "cross-entropy,weight=1:2:0.5": (X, LABELS, with_keys(F.cross_entropy, weight=WEIGHTS)),
    "cross-entropy,label_smoothing=0.2": (X, LABELS, with_keys(F.cross_entropy, label_smoothing=0.2)),
    "cross-entropy,axis=1,ignore_index=255,weight=1:2:0.5,label_smoothing=0.1": (
        MAPS,
        PIXELS,
        with_keys(F.cross_entropy, ignore_index=255, weight=WEIGHTS, label_smoothing=0.1),
    ),
    "cross-entropy,shift": (TOKENS, WORDS, shifted),
    "cross-entropy,soft=true": (X, SPARSE, F.cross_entropy),
    "cross-entropy,soft,weight=1:2:0.5,label_smoothing=0.1": (
        X,
        SHARES,
        with_keys(F.cross_entropy, weight=WEIGHTS, label_smoothing=0.1),
    ),
    "nll": (X, LABELS, F.nll_loss),
    "nll,axis=1,ignore_index=255,weight=1:2:0.5": (
        MAPS,
        PIXELS,
        with_keys(F.nll_loss, ignore_index=255, weight=WEIGHTS),
    ),
    "nll,shift=1": (TOKENS, WORDS, lambda x, t: F.nll_loss(x[:, :-1].mT, t[:, 1:])),
    "bce-with-logits": (np.float32([[0, -0.0, 200], [-200, 1, 0]] * 3), SPARSE, BCE),
    "bce-with-logits,weight=1:2:0.5": (X, SHARES, with_keys(BCE, weight=WEIGHTS)),
    "bce-with-logits,pos_weight=1:2:0.5": (X, SHARES, with_keys(BCE, pos_weight=WEIGHTS)),
    "bce-with-logits,pos_weight=2": (X, SHARES, with_keys(BCE, pos_weight=WEIGHTS[1])),
    "kl-div": (X, SPARSE, lambda x, t: F.kl_div(x, t, reduction="none").mean()),
    "kl-div,reduction=batchmean": (X, SHARES, with_keys(F.kl_div, reduction="batchmean")),
    "kl-div,log_target,reduction=sum": (X, T, with_keys(F.kl_div, reduction="sum", log_target=True)),
    "kl-div,logits,reduction=sum": (X, SHARES, lambda x, t: F.kl_div(x.log_softmax(1), t, reduction="sum")),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("loss", CASES)
def test_value_and_gradient_equal_pytorchs(loss, dynamic):
    x, target, formula = CASES[loss]
    assert_agree(ours(loss, x, target, dynamic=dynamic), theirs(formula, x, target))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("loss", ["huber", "cosine", "cross-entropy", "bce-with-logits", "kl-div"])
def test_other_float_types(loss, dtype):
    x, target, formula = CASES[loss]
    x, target = x.astype(dtype), target if target.dtype == np.int64 else target.astype(dtype)
    value, gradient = ours(loss, x, target)
    want = theirs(formula, x, target)
    assert (value.dtype, gradient.dtype) == (np.promote_types(dtype, np.float32), dtype)
    assert_allclose(value, want[0], rtol=1e-5)
    assert_allclose(gradient, want[1], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("keys", ["", ",weight=1:2:0.5,label_smoothing=0.1"])
def test_a_batch_of_ignored_labels_gives_zeros(keys):
    value, gradient = ours(f"cross-entropy{keys}", X, np.full(6, -100))
    assert value == 0
    assert_array_equal(gradient, 0)


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        ("cross-entropy", np.array([1, -100])),
        ("cross-entropy,soft", f32([0, 0.5, 0.5], [0, 1, 0])),
        ("kl-div,logits", f32([0, 0.5, 0.5], [0, 1, 0])),
    ],
)
def test_a_masked_class_counts_like_a_very_unlikely_one(loss, target):
    masked, unlikely = (f32([low, 1, 2], [low, 0, 3]) for low in (-np.inf, -1e4))
    assert_agree(ours(loss, masked, target), ours(loss, unlikely, target))


@pytest.mark.parametrize("opset", [18, 22])
def test_bce_is_stable_in_float64(opset):
    x, target = np.array([1e3, -1e3, 0]), np.array([0, 1, 0.25])
    compiled = compile_model(parse(model(x), opset), loss="bce-with-logits")
    results = run(compiled, {"x": x, "y_target": target})
    assert_agree((results["loss"], results["x_grad"]), theirs(BCE, x, target), rtol=1e-12, atol=0)


@pytest.mark.parametrize("loss", ["mse", "cosine", "cross-entropy", "bce-with-logits", "kl-div"])
def test_no_loss_makes_the_models_own_rules_guard_against_infinity(loss):
    compiled = compile_model(model(X, body="relu = Relu(x)  y = Neg(relu)"), loss=loss)
    (last,) = (node for node in compiled.graph.node if "x_grad" in node.output)
    assert last.op_type == "Mul"


def test_large_logits_are_stable():
    x = f32([1e4, -1e4, 0], [0, 1e4, 1e4])
    assert_agree(ours("cross-entropy", x, LABELS[1::2][:2]), theirs(F.cross_entropy, x, LABELS[1::2][:2]))


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range_is_an_error(label):
    with pytest.raises(Exception, match="label_out_of_range"):
        ours("cross-entropy", X, np.array([0, 1, 2, 0, 1, label]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_cross_entropy_makes_few_passes_and_no_copy(dynamic):
    compiled = compile_model(model(TOKENS, dynamic), loss="cross-entropy,shift")
    large = {"x", "y"}
    passes = []
    for node in compiled.graph.node:
        shrinks = node.op_type in ("Shape", "GatherElements")
        if large.intersection(node.input) and not shrinks:
            large.update(node.output)
            passes.append(node.op_type)
    assert [name for name in passes if name != "Identity"] == ["LogSoftmax", "Exp", "Mul", "ScatterElements"]
    assert count(compiled, "ArgMax") == 0


@pytest.mark.parametrize(
    ("loss", "x", "target", "formula"),
    [
        ("mse", X, T, F.mse_loss),
        ("bce-with-logits", X, SHARES, BCE),
        ("cosine", X, T, with_keys(F.cosine_embedding_loss, target=torch.ones(6))),
        ("cross-entropy,axis=1,ignore_index=255", MAPS, PIXELS, with_keys(F.cross_entropy, ignore_index=255)),
        ("cross-entropy,soft", X, SHARES, F.cross_entropy),
        (
            "cross-entropy,label_smoothing=0.2,weight=1:2:0.5",
            X,
            LABELS,
            with_keys(F.cross_entropy, label_smoothing=0.2, weight=WEIGHTS),
        ),
    ],
)
def test_without_a_reduction_each_entry_has_its_loss_and_the_gradient_is_their_sums(loss, x, target, formula):
    entries, gradient = ours(f"{loss},reduction=none", x, target)
    given = torch.tensor(target)
    want = formula(
        torch.tensor(x).double(), given.double() if given.is_floating_point() else given, reduction="none"
    )
    assert entries.shape == want.shape
    assert_agree((entries, gradient), (want, theirs(lambda *x: formula(*x, reduction="sum"), x, target)[1]))
