import os

import numpy as np
import pytest
from programs import TRIPS, random_program
from support import compile_model, gradients, normal

from onnx_autodiff.compiler.options import STRATEGIES

FEEDS = {
    "a": normal(3),
    "b": normal(3, seed=1),
    "rows": normal(TRIPS, 3),
    "n": np.array(TRIPS),
    "yes": np.array(True),
    "no": np.array(False),
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", "20"))))
def test_every_strategy_agrees_with_the_unrolled_program(seed):
    def found(text, **keywords):
        model = compile_model(text, wrt=["a", "b", "rows"], allow_unused=True, **keywords)
        return gradients(model, FEEDS, {"y": normal(3, seed=2)})

    nested, unrolled = random_program(seed)
    want = found(unrolled)
    for strategy in STRATEGIES:
        for name, got in found(nested, stitch=strategy).items():
            np.testing.assert_allclose(got, want[name], rtol=1e-4, atol=1e-5, err_msg=f"{strategy}: {name}")
