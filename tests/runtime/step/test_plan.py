import numpy as np
import pytest

from onnx_autodiff.runtime.step.plan import Plan


def test_each_epoch_takes_every_example_once_in_its_own_order():
    plan = Plan(examples=10, batch_size=4, epochs=2)
    batches = [plan.rows(step) for step in range(plan.steps)]
    first, second = np.concatenate(batches).reshape(2, 10).tolist()
    assert list(map(len, batches)) == [4, 4, 2] * 2
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert Plan(10, 10, 1, seed=1).rows(0).tolist() != first


def test_a_full_last_batch_is_filled_from_the_first():
    plan = Plan(examples=10, batch_size=4, epochs=1, full_batches=True)
    assert plan.rows(2).tolist() == [*Plan(10, 4, 1).rows(2), *plan.rows(0)[:2]]


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        ({"warmup": 0.5}, [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ({"warmup": 2, "schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "accumulate": 2}, [1, 1, 0.75, 0.75, 0.25, 0.25]),
    ],
)
def test_learning_rates(settings, rates):
    plan = Plan(examples=3, batch_size=1, epochs=2, **settings)
    np.testing.assert_allclose([plan.learning_rate(step) for step in range(6)], rates)


def test_grouping_by_length_uses_each_example_once_and_leaves_little_padding():
    lengths = np.random.default_rng(0).integers(5, 100, 1003)
    plan = Plan(1003, 8, 2, lengths=lengths)
    epochs = [[plan.rows(epoch * 126 + step) for step in range(126)] for epoch in range(2)]
    for batches in epochs:
        assert sorted(np.concatenate(batches)) == list(range(1003))
        assert sum(len(rows) * lengths[rows].max() for rows in batches) < 1.05 * lengths.sum()
    assert not {frozenset(rows) for rows in epochs[0]} & {frozenset(rows) for rows in epochs[1]}
