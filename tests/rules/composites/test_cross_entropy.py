import numpy as np
import pytest
from support import assert_gradients_match, compile_model, count, normal, parse


@pytest.mark.parametrize(
    ("shape", "axis", "is_whole"),
    [((4, 1), 1, True), ((4, 5), -1, True), ((2, 1), 1, False), ((4, 3), 0, False)],
)
def test_picked_log_probabilities(shape, axis, is_whole):
    source = parse(
        f"""g (float[4, 3] x, int64{list(shape)} at) => (float{list(shape)} y)
        {{ log_p = LogSoftmax(x)  y = GatherElements<axis={axis}>(log_p, at) }}"""
    )
    compiled = compile_model(source)
    assert (count(compiled, "Sub") == 0) == is_whole
    feeds = {"x": normal(4, 3), "at": np.random.default_rng(0).integers(-3, 3, shape)}
    assert_gradients_match(source, compiled, feeds)
