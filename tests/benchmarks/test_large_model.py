import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks/large_model.py"


@pytest.mark.slow
def test_a_billion_int4_weights_take_a_checked_step_within_two_and_a_half_gigabytes():
    printed = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, check=True).stdout
    count, peak = re.search(r"([\d,]+) int4 weights, 256 tokens: .* (\d+) MiB", printed).groups()
    assert int(count.replace(",", "")) > 1e9
    assert int(peak) * 2**20 < 2.5e9
