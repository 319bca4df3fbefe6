import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import MPIEXEC

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not MPIEXEC, reason="needs mpiexec, as from the extra 'mpi'")
def test_it_measures_two_ranks_and_marks_its_projection():
    own = ["--own", "fixtures/digits.onnx", "fixtures/digits_train.npz", "cross-entropy"]
    command = [MPIEXEC, "-n", "2", sys.executable, "benchmarks/ranks.py", *own, "--rounds", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\| LoRA rank 8 \| [\d.]+ ms \| [\d.]+ ms \| \d+% \|", done.stdout)
    assert done.stdout.count("Projection, not measured") == 1
