import numpy as np
import pytest

from onnx_autodiff.runtime.measure.metrics import macro_f1, spearman


def test_macro_f1_counts_the_classes_that_are_labelled_or_predicted():
    truths, predictions = np.array([0, 0, 0, 1, 1, 5]), np.array([0, 0, 1, 1, 3, 5])
    assert macro_f1(truths, predictions) == pytest.approx((4 / 5 + 2 / 4 + 0 + 1) / 4)


def test_spearman_gives_ties_their_mean_rank():
    wanted = np.corrcoef([1, 2.5, 2.5, 4], [2, 1, 3, 4])[0, 1]
    assert spearman(np.array([1, 7, 7, 90]), np.array([0.2, 0.1, 0.3, 9])) == pytest.approx(wanted)
    assert spearman(np.ones(3), np.arange(3)) is None
