import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import compile_model, normal, run

torch = pytest.importorskip("torch")

DYNAMIC = "g (float[N, T, C] x) => (float[N, T, C] y) { y = Identity(x) }"
STATIC = "g (float[4, 7, 5] x) => (float[4, 7, 5] y) { y = Identity(x) }"
GIVEN = "g (float[N, T, C] x, int32[N] frames) => (float[N, T, C] y) { y = Identity(x) }"
X = 2 * normal(4, 7, 5)
LABELS = np.array([[1, 1, 2, 3], [3, -1, -1, -1], [-100] * 4, [2, 3, 2, -1]])


def assert_equals_pytorch(text, loss, x=X, labels=LABELS, frames=None, atol=1e-5, **keys):
    results = run(compile_model(text, loss=loss), {"x": x, "y_target": labels, "frames": frames})
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    lengths = [x.shape[1]] * len(x) if frames is None else frames.tolist()
    log_p, known = leaf.log_softmax(2).transpose(0, 1), torch.tensor(labels.clip(0))
    want = torch.nn.functional.ctc_loss(log_p, known, lengths, (labels >= 0).sum(1).tolist(), **keys)
    want.backward()
    assert_allclose(results["loss"], want.item(), rtol=1e-5)
    # PyTorch gives NaN for an example that cannot be aligned.
    assert_allclose(results["x_grad"], leaf.grad.nan_to_num().numpy(), atol=atol)


@pytest.mark.parametrize("text", [STATIC, DYNAMIC])
def test_repeats_padding_and_an_empty_target(text):
    assert_equals_pytorch(text, "ctc")


def test_another_blank_and_a_sum():
    assert_equals_pytorch(DYNAMIC, "ctc,blank=4,reduction=sum", blank=4, reduction="sum")


@pytest.mark.parametrize(("text", "dtype"), [(DYNAMIC, np.int64), (GIVEN, np.int32)])
def test_input_lengths_are_a_new_input_or_the_models_own(text, dtype):
    assert_equals_pytorch(text, "ctc,input_lengths=frames", frames=np.array([5, 7, 2, 3], dtype))


@pytest.mark.parametrize("zero", [False, True])
def test_labels_that_do_not_fit_leave_the_gradient_finite(zero):
    assert_equals_pytorch(DYNAMIC, f"ctc,zero_infinity={zero}", x=X[:, :4], zero_infinity=zero)


def test_a_long_sequence_does_not_underflow():
    labels = np.random.default_rng(0).integers(1, 5, (2, 60))
    assert_equals_pytorch(DYNAMIC, "ctc", x=3 * normal(2, 400, 5), labels=labels)


def test_a_masked_class_gives_no_nan():
    x = X.copy()
    x[:, 2, 1] = -np.inf
    results = run(compile_model(DYNAMIC, loss="ctc"), {"x": x, "y_target": LABELS})
    assert np.isfinite(results["loss"])
    assert np.isfinite(results["x_grad"]).all()


@pytest.mark.parametrize("row", [[1, 2, 0, 0], [1, -1, 2, -1], [1, 5, -1, -1]])
def test_padding_with_blanks_or_in_the_middle_is_an_error(row):
    with pytest.raises(Exception, match="label_out_of_range"):
        run(compile_model(DYNAMIC, loss="ctc"), {"x": X, "y_target": np.array([row] * 4)})
