import numpy as np

from onnx_autodiff.runtime.data.dataset import Dataset


def test_a_held_out_fraction_is_stratified_and_leaves_rare_classes_to_train_on():
    classes = np.array([0] * 60 + [1] * 30 + [2] * 9 + [3])
    data = Dataset("'data'", 100, lambda rows, _: {"row": rows}, {}, classes=classes)
    kept, held_out = (x.batch(np.arange(x.examples))["row"] for x in data.split(0.1, seed=0))
    assert sorted([*kept, *held_out]) == list(range(100))
    assert np.bincount(classes[held_out]).tolist() == [6, 3, 1]
    assert data.split(0.1, seed=0)[0].fingerprint != data.split(0.1, seed=1)[0].fingerprint
