"""Running a job in a child process, so that a crash or a hang inside onnxruntime becomes an exception."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NoReturn, TypeVar

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.runtime.engine.ort import Libraries, custom_operators, loaded_libraries

Result = TypeVar("Result")
Progress = Callable[[int, int], None]
Job = Callable[[Progress], Result]

# A fork saves two seconds of imports. Elsewhere the system's own libraries do not survive one.
CAN_FORK = sys.platform == "linux"


class Aborted(Exception):
    """The job crashed or ran out of time."""


@dataclass
class _Child:
    pid: int
    replies: IO[bytes]
    lifeline: IO[bytes]  # The child leaves when this closes, as it does when the parent dies.
    wait: Callable[[], int]


def will_fork() -> bool:
    """Return whether a job shares this process's objects. Some of MPI's networks do not survive a fork."""
    return CAN_FORK and "mpi4py.MPI" not in sys.modules


def run_isolated(job: Job[Result], seconds: float, progress: Progress | None = None) -> Result:
    """Call `job`, which a spawn pickles, with a callback for its progress. AutodiffErrors pass through."""
    child = _fork(job) if will_fork() else _spawn(functools.partial(_with_operators, loaded_libraries(), job))
    messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(child.replies, messages), daemon=True).start()
    try:
        kind, content = _await_end(messages, seconds, progress)
    finally:
        status = _stop(child)
    if kind == "gone":
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise Aborted(f"its process crashed ({how})")
    if kind == "error":
        raise content
    result: Result = content
    return result


def _with_operators(libraries: Libraries, job: Job[Result], progress: Progress) -> Result:
    with custom_operators(libraries):
        return job(progress)


def _await_end(
    messages: queue.SimpleQueue[tuple[str, Any]], seconds: float, progress: Progress | None
) -> tuple[str, Any]:
    deadline = time.monotonic() + seconds
    while True:
        try:
            kind, content = messages.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            raise Aborted(f"it reached its time limit of {seconds:.0f} s") from None
        if kind != "progress":
            return kind, content
        if progress:
            progress(*content)


def _listen(replies: IO[bytes], messages: queue.SimpleQueue[tuple[str, Any]]) -> None:
    with replies, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(replies))
    messages.put(("gone", None))


def _stop(child: _Child) -> int:
    with contextlib.suppress(OSError):
        os.kill(child.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    with contextlib.suppress(OSError):
        child.lifeline.close()
    try:
        return child.wait()
    except ChildProcessError:  # The caller's program ignores SIGCHLD, so no status is kept.
        return 1


def _fork(job: Job[Any]) -> _Child:
    replies_out, replies_in = os.pipe()
    lifeline_out, lifeline_in = os.pipe()
    with warnings.catch_warnings():
        # Python warns about the parent's threads. The child uses none of their sessions or locks.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        os.close(replies_out)
        os.close(lifeline_in)
        _serve(job, os.fdopen(replies_in, "wb"), os.fdopen(lifeline_out, "rb"))
    os.close(replies_in)
    os.close(lifeline_out)
    return _Child(
        pid,
        os.fdopen(replies_out, "rb"),
        os.fdopen(lifeline_in, "wb"),
        lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]),
    )


def _spawn(job: Job[Any]) -> _Child:
    """A fresh interpreter. Unlike multiprocessing's, it does not import the caller's main script again."""
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _serve_spawned; _serve_spawned()"
    process = subprocess.Popen([sys.executable, "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdin is not None
    assert process.stdout is not None
    with contextlib.suppress(BrokenPipeError):  # Reported as a crash.
        pickle.dump(job, process.stdin)
        process.stdin.flush()
    return _Child(process.pid, process.stdout, process.stdin, process.wait)


def _serve_spawned() -> NoReturn:
    _serve(pickle.load(sys.stdin.buffer), os.fdopen(os.dup(sys.stdout.fileno()), "wb"), sys.stdin.buffer)


def _serve(job: Job[Any], replies: IO[bytes], lifeline: IO[bytes]) -> NoReturn:
    def send(kind: str, content: object) -> None:
        replies.write(pickle.dumps((kind, content)))
        replies.flush()

    try:
        _silence()
        threading.Thread(target=_leave_with_parent, args=(lifeline,), daemon=True).start()
        send("result", job(lambda done, total: send("progress", (done, total))))
    except AutodiffError as error:
        send("error", error)
    except MemoryError:
        send("error", Aborted("it ran out of memory"))
    except Exception as error:
        send("error", Aborted(f"it met an unexpected {type(error).__name__}: {error}"))
    finally:
        os._exit(0)  # Never return into the caller's code, or run its exit handlers.


def _silence() -> None:
    """Native code prints as it crashes, and the parent alone speaks to the user."""
    faulthandler.disable()
    warnings.simplefilter("ignore")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in 1, 2:
        os.dup2(nowhere, stream)


def _leave_with_parent(lifeline: IO[bytes]) -> None:
    lifeline.read()
    os._exit(1)
