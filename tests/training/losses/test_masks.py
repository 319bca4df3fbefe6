import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_model, normal, parse, run

from onnx_autodiff import AutodiffError, differentiate

X = normal(3, 4, 5)
# Padding on the right, on the left, and nothing else.
MASK = np.array([[1, 1, 1, 0], [0, 0, 1, 1], [0, 0, 0, 0]], bool)
LABELS = np.arange(12).reshape(3, 4) % 5
SHARES = np.exp(normal(3, 4, 5, seed=1)) / np.exp(normal(3, 4, 5, seed=1)).sum(-1, keepdims=True)


def model(shape="N, T, 5", mask="bool[N, T]"):
    return f"g (float[{shape}] x, {mask} keep) => (float[{shape}] y) {{ y = Identity(x) }}"


def results_of(text, loss, x, target, mask=MASK):
    results = run(compile_model(text, loss=loss, wrt="x"), {"x": x, "keep": mask, "y_target": target})
    return results["loss"], results["x_grad"]


def spoiled(target):
    copy = target.copy()
    copy[~MASK] = 99 if target.dtype == np.int64 else np.nan
    return copy


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        ("mse", SHARES),
        ("l1,reduction=sum", SHARES),
        ("huber", SHARES),
        ("cosine", SHARES),
        ("bce-with-logits,pos_weight=2", SHARES),
        ("kl-div,logits", SHARES),
        ("kl-div,log_target", np.log(SHARES)),
        ("cross-entropy,soft,label_smoothing=0.1", SHARES),
        ("cross-entropy,weight=1:2:3:4:5,label_smoothing=0.1", LABELS),
        ("nll", LABELS),
    ],
)
def test_a_masked_loss_is_the_loss_of_the_other_positions(loss, target):
    value, gradient = results_of(model(), f"{loss},mask=keep", spoiled(X), spoiled(target))
    want = results_of(model("K, 5"), loss, X[MASK], target[MASK])
    assert_allclose(value, want[0], rtol=1e-5, equal_nan=False)
    assert_allclose(gradient[MASK], want[1], atol=1e-6, equal_nan=False)
    assert not gradient[~MASK].any()


@pytest.mark.parametrize(
    ("kind", "dtype"), [("int64", np.int64), ("float16", np.float16), ("uint8", np.uint8)]
)
def test_shift_leaves_out_the_positions_whose_label_is_masked(kind, dtype):
    mask = (3 * MASK).astype(dtype)
    got = results_of(model(mask=f"{kind}[N, T]"), "cross-entropy,shift,mask=keep", X, spoiled(LABELS), mask)
    log_p = X - np.logaddexp.reduce(X, -1, keepdims=True)
    chosen = np.take_along_axis(log_p[:, :-1], LABELS[:, 1:, None], -1)
    assert_allclose(got[0], -chosen[MASK[:, 1:]].mean(), rtol=1e-5)


@pytest.mark.parametrize(
    ("declared", "axes"),
    [
        ("N", (0,)),
        ("N, W", (0, 2)),
        ("N, 1, W", (0, 2)),
        ("N, 4", (0, 1)),
        ("N, 4, W", (0, 1, 2)),
        ("N, 1, 1, W", (0, 2)),
    ],
)
def test_a_mask_finds_its_axes(declared, axes):
    kept = normal(*(size if axis in axes else 1 for axis, size in enumerate(X.shape)), seed=2)
    kept = kept > np.median(kept)
    mask = kept.reshape([{"N": 3, "W": 5}.get(size) or int(size) for size in declared.split(", ")])
    value, _ = results_of(model("N, 4, W", f"bool[{declared}]"), "mse,mask=keep", X, SHARES, mask)
    assert_allclose(value, np.mean((X - SHARES) ** 2, where=kept), rtol=1e-5)


def test_a_mask_skips_the_class_axis():
    got = results_of(model("N, 5, T"), "cross-entropy,axis=1,mask=keep", X.swapaxes(1, 2).copy(), LABELS)
    assert_allclose(got[0], results_of(model(), "cross-entropy,mask=keep", X, LABELS)[0], rtol=1e-6)


def test_batchmean_counts_the_examples_that_keep_a_position():
    value, _ = results_of(model(), "kl-div,logits,reduction=batchmean,mask=keep", X, SHARES)
    assert_allclose(2 * value, results_of(model(), "kl-div,logits,reduction=sum,mask=keep", X, SHARES)[0])


def test_ctc_skips_masked_frames_and_examples():
    labels = np.array([[1, 2], [3, -1], [99, 0]])
    value, gradient = results_of(model(), "ctc,mask=keep", spoiled(X), labels)
    alone = [results_of(model(), "ctc", X[i, MASK[i]][None], labels[i : i + 1]) for i in range(2)]
    assert_allclose(value, (alone[0][0] + alone[1][0]) / 2, rtol=1e-5)
    assert_allclose(gradient[MASK], np.concatenate([x[1][0] for x in alone]) / 2, atol=1e-6)
    assert not gradient[~MASK].any()


def test_a_mask_of_zeros_gives_zeros():
    value, gradient = results_of(model(), "mse,mask=keep", X, SHARES, np.zeros_like(MASK))
    assert value == 0
    assert not gradient.any()


def test_a_mask_of_other_sizes_does_not_broadcast():
    with pytest.raises(Exception, match="keep/has_the_wrong_shape"):
        results_of(model(mask="bool[N, S]"), "mse,mask=keep", X, SHARES, MASK[:, :1])


@pytest.mark.parametrize(("loss", "mask"), [("mse", "bool[7, 7, 7]"), ("cross-entropy", "bool[N, T, 5]")])
def test_a_mask_that_cannot_fit_is_refused(loss, mask):
    with pytest.raises(AutodiffError, match="the mask 'keep' is bool"):
        compile_model(model(mask=mask), loss=f"{loss},mask=keep")


def test_a_mask_that_fits_in_several_ways_is_reported():
    with pytest.warns(UserWarning, match=r"laid along its axes \[0, 1\]"):
        differentiate(parse(model("N, 5, 5", "bool[N, 5]")), loss="mse,mask=keep")
