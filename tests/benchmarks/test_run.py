import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

RUN = Path(__file__).parents[2] / "benchmarks/run.py"
pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="needs the bench extra")


@pytest.mark.slow
def test_the_mlp_is_timed_only_while_its_gradients_agree(tmp_path):
    def run(*options):
        fixed = ["--only", "mlp", "--peers", "eager", "--threads", "1", "--rounds", "1", "--cache", tmp_path]
        return subprocess.run([sys.executable, RUN, *fixed, *options], capture_output=True, text=True)

    done = run("--profile")
    assert done.returncode == 0, done.stdout + done.stderr
    for job in "Forward and backward", "Step with AdamW":
        assert re.search(rf"### {job}, 1 thread: time.*\n\n.*\n.*\n\| MLP .* ms \| \d+\.\d\d \|", done.stdout)
    assert "| Gemm |" in done.stdout

    reference = tmp_path / "workloads/mlp/onnx-gradients.npz"
    with np.load(reference) as archive:
        gradients = dict(archive)
    np.savez(reference, **gradients | {"2.bias": 1.1 * gradients["2.bias"]})
    done = run("--jobs", "gradients")
    assert done.returncode == 1
    assert "its gradient of 2.bias is off" in done.stdout
    assert "ms | none |" in done.stdout
