"""The driver's side of the workers, and the environments that they run in."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from contenders import Contender


class Failure(Exception):
    """Why a contender has no figure."""


class Worker:
    def __init__(self, module: str, cache: str, python: str = sys.executable) -> None:
        self.log = Path(cache, "logs", f"{module}.log")
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                [python, str(Path(__file__).with_name("worker.py")), module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                # NumPy's idle threads would spin, and count as CPU time.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"},
            )

    def ask(self, command: str, **arguments) -> dict:
        try:
            print(json.dumps([command, arguments]), file=self._process.stdin, flush=True)
            answer = json.loads(self._process.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            raise Failure(f"its process ended with status {self._process.wait()}") from None
        if "error" in answer:
            raise Failure(answer["error"])
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def interpreter(contender: Contender, cache: str) -> str:
    """Return the Python that runs a contender. An environment of its own is made on first use."""
    if not contender.requirements:
        return sys.executable
    folder = Path(cache, "environments", contender.title)
    if problem := _install(folder, tuple(contender.pinned_requirements())):
        raise Failure(f"it cannot be installed: {problem}")
    return str(folder / "bin/python")


@cache
def _install(folder: Path, requirements: tuple[str, ...]) -> str | None:
    stamp, wanted = folder / "installed.txt", "\n".join(requirements)
    if stamp.exists() and stamp.read_text() == wanted:
        return None
    for command in (
        [sys.executable, "-m", "venv", "--clear", folder],
        [folder / "bin/python", "-m", "pip", "install", "--disable-pip-version-check", *requirements],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            return (done.stderr or done.stdout).strip().splitlines()[-1]
    stamp.write_text(wanted)
    return None
