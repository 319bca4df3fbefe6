import subprocess
import sys
from pathlib import Path

import pytest

MODES = Path(__file__).parents[2] / "benchmarks/modes"


@pytest.mark.slow
def test_each_task_agrees_with_its_peers_and_gets_a_row():
    pytest.importorskip("jax")
    command = [sys.executable, MODES, "--networks", "mlp", "--seconds", "0.05"]
    rows = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    assert len(rows) == 6
    assert all(float(x) > 0 for row in rows for x in row.split(" | ")[2:5])
