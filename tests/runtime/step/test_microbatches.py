import numpy as np
import pytest

from onnx_autodiff.runtime.step.microbatches import split_batch


@pytest.mark.parametrize("fixed", [1, 4, 6, 7])
@pytest.mark.parametrize("examples", [1, 5, 23])
def test_each_example_counts_once_in_parts_of_the_fixed_size(examples, fixed):
    parts = split_batch(np.arange(examples), 1, fixed)
    assert {len(part.rows) for part in parts} == {fixed}
    np.testing.assert_allclose(sum(x.factor * np.bincount(x.rows, minlength=examples) for x in parts), 1)
