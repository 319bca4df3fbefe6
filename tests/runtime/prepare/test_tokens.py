import tracemalloc

import numpy as np
import pytest

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.prepare.tokens import Encoded, TokenStore, padded_together

EXAMPLES = [
    Encoded([5, 6]),
    Encoded([7, 8, 9], type_ids=[0, 1, 1], counted=[False, False, True], was_cut=True),
    Encoded([4]),
    Encoded([3, 2], counted=[True, False]),
]


def stored(*pieces):
    store = TokenStore()
    for piece in pieces:
        store.extend(piece)
    return store


def test_a_store_describes_its_examples():
    store = stored(EXAMPLES)
    assert (len(store), store.cut, store.lengths.tolist()) == (4, 1, [2, 3, 1, 2])
    assert store.uncounted.tolist() == [2, 3]
    assert store.distinct_ids().tolist() == [2, 3, 4, 5, 6, 7, 8, 9]


def test_rows_are_padded_to_their_own_longest():
    batch = stored(EXAMPLES).padded([2, 1, 0], 99)
    assert batch.ids.tolist() == [[4, 99, 99], [7, 8, 9], [5, 6, 99]]
    assert batch.mask.tolist() == [[1, 0, 0], [1, 1, 1], [1, 1, 0]]
    assert batch.type_ids.tolist() == [[0, 0, 0], [0, 1, 1], [0, 0, 0]]
    assert batch.counted.tolist() == [[1, 0, 0], [0, 0, 1], [1, 1, 0]]
    assert stored(EXAMPLES).padded([0, 2], 99).ids.shape == (2, 2)


def test_rows_are_padded_on_the_left_and_to_a_width():
    batch = stored(EXAMPLES).padded(np.array([0, 1]), 99, side="left", width=4)
    assert batch.ids.tolist() == [[99, 99, 5, 6], [99, 7, 8, 9]]
    assert batch.counted.tolist() == [[0, 0, 1, 1], [0, 0, 0, 1]]
    with pytest.raises(AutodiffError, match="--max-length 2"):
        stored(EXAMPLES).padded([1], 99, width=2)


def test_several_stores_form_one_batch_whatever_their_ids():
    large = stored([Encoded([1, 2]), Encoded([3, 70_000, 4])])
    batch = padded_together([(stored(EXAMPLES), [2]), (large, [1, 0])], 0)
    assert batch.ids.tolist() == [[4, 0, 0], [3, 70_000, 4], [1, 2, 0]]


def test_the_checksum_follows_the_content_alone():
    assert stored(EXAMPLES).checksum == stored(EXAMPLES[:1], EXAMPLES[1:]).checksum
    variants = [
        [Encoded([1, 2])],
        [Encoded([1, 3])],
        [Encoded([1]), Encoded([2])],
        [Encoded([1, 2], type_ids=[0, 1])],
        [Encoded([1, 2], counted=[False, True])],
    ]
    assert len({stored(variant).checksum for variant in variants}) == len(variants)


def test_memory_is_two_bytes_a_token_and_eight_an_example():
    tracemalloc.start()
    try:
        store = stored(Encoded(list(range(16))) for _ in range(5_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * len(store) * (2 * 16 + 8)
