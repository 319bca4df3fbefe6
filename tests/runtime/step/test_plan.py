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
