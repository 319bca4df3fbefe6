import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_third_of_the_distance_to_the_float_model_is_won_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(Path(__file__).parents[2] / "examples/repair_quantized.py")
    assert found["after"] < found["before"] * 2 / 3
    assert Path("repaired.onnx").stat().st_size < 1.01 * Path("int4.onnx").stat().st_size
