import functools
import os
import signal
import subprocess
import sys
import threading

import pytest

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.engine import child_process
from onnx_autodiff.runtime.engine.child_process import Aborted, run_isolated


def fail(error, progress):
    raise error


def test_a_result_comes_from_another_process_after_its_progress():
    heard = []
    pid = run_isolated(
        lambda progress: progress(1, 2) or os.getpid(), 60, lambda *counts: heard.append(counts)
    )
    assert pid != os.getpid()
    assert heard == [(1, 2)]


def test_a_users_error_passes_through():
    with pytest.raises(AutodiffError, match="bad input"):
        run_isolated(functools.partial(fail, AutodiffError("bad input")), 60)


@pytest.mark.parametrize(
    ("job", "seconds", "cause"),
    [
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), 60, "crashed"),
        (lambda _: threading.Event().wait(), 0.1, "time limit"),
        (functools.partial(fail, MemoryError()), 60, "memory"),
    ],
)
def test_a_job_that_does_not_finish_says_why(job, seconds, cause):
    with pytest.raises(Aborted, match=cause):
        run_isolated(job, seconds)


def test_it_works_without_fork(monkeypatch):
    monkeypatch.setattr(child_process, "CAN_FORK", False)
    assert run_isolated(callable, 60) is True


def test_the_child_does_not_outlive_its_parent():
    # The child inherits the pipe, which therefore only ends when both processes have gone.
    reader, writer = os.pipe()
    script = """if True:
        import os, threading
        from onnx_autodiff.runtime.engine.child_process import run_isolated
        hang = lambda progress: progress(0, 0) or threading.Event().wait()
        run_isolated(hang, 60, lambda *_: os._exit(7))"""
    parent = subprocess.run([sys.executable, "-c", script], pass_fds=[writer], check=False)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        assert (parent.returncode, pipe.read()) == (7, "")
