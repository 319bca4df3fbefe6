import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(find_spec, ("onnxruntime_genai", "transformers"))), reason="needs the builder"
)
def test_the_manual_has_the_rows_that_the_script_prints():
    """Between them, these two have experts, a sliding cache and every layer that takes attention's place."""
    command = [sys.executable, "benchmarks/families.py", "gpt-oss", "Qwen3.5 MoE"]
    rows = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
    assert [row.endswith("| trains | trains |") for row in rows] == [True, True]
    assert set(rows) <= set((ROOT / "docs/families.md").read_text(encoding="utf-8").splitlines())
