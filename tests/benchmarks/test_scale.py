import subprocess
import sys
from pathlib import Path

SCALE = Path(__file__).parents[2] / "benchmarks/scale.py"


def test_a_model_with_external_weights_is_compiled_run_and_reported():
    command = [sys.executable, SCALE, "--nodes", "--gigabytes", "0.05"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| 0.1 GB of external weights |" in done.stdout
