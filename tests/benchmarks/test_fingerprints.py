import runpy
from pathlib import Path

import onnx
from support import parse

SCRIPT = Path(__file__).parents[2] / "benchmarks/fingerprints.py"


def test_a_fingerprint_repeats_and_follows_the_flags(tmp_path):
    fingerprint, path = runpy.run_path(str(SCRIPT))["fingerprint"], tmp_path / "model.onnx"
    onnx.save(
        parse("g (float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {1, -2}> { y = MatMul(x, w) }"), path
    )
    plain, again, split, wrong = (
        fingerprint(path, x) for x in ("", "", "--backward {other}", "--wrt absent")
    )
    assert plain == again != split
    assert [x.startswith("error") for x in (plain, split, wrong)] == [False, False, True]
