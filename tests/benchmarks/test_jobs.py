import runpy
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).parents[2] / "benchmarks/jobs"


def test_no_message_is_both_trained_on_and_held_out():
    labelled = runpy.run_path(JOBS / "made_data.py")["labelled"]
    seen, held_out = (dict(labelled(2000, is_held_out)) for is_held_out in (False, True))
    assert not seen.keys() & held_out.keys()
    assert set(seen.values()) == set(held_out.values())


@pytest.mark.slow
def test_a_job_is_timed_beside_both_pytorch_scripts():
    flags = "--only", "messages", "--threads", "1", "--scale", "0.1"
    done = subprocess.run([sys.executable, JOBS, *flags], capture_output=True, text=True, check=True)
    title, threads, *figures, _ = done.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert (title, threads) == ("MiniLM, all weights", "1")
    assert len(figures) == 5
    assert all(float(x) > 0 for x in figures)
