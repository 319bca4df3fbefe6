"""A process that holds one contender. It answers each line of JSON on its input with one on its output."""

import json
import os
import re
import resource
import sys
import time
import traceback
from importlib import import_module
from pathlib import Path

import numpy as np
from workloads import Case


class Server:
    def __init__(self, module: str) -> None:
        self.module = import_module(module)
        self.idle_bytes = peak_bytes()

    def prepare(self, case: dict) -> dict:
        return self.module.prepare(Case(**case)) or {}

    def load(self, case: dict, gradients_file: str) -> dict:
        """Do the job twice, which warms it up, and return what the driver checks."""
        self.work = self.module.load(Case(**case))
        first = float(self.work()[0])
        started = time.process_time()
        second, gradients = self.work()
        seconds = time.process_time() - started
        np.savez(gradients_file, **dict(gradients))
        return {"losses": [first, float(second)], "seconds": seconds}

    def time(self, calls: int) -> dict:
        cpu, wall = time.process_time(), time.perf_counter()
        for _ in range(calls):
            self.work()
        return {"cpu": (time.process_time() - cpu) / calls, "wall": (time.perf_counter() - wall) / calls}

    def memory(self) -> dict:
        return {"peak": peak_bytes(), "idle": self.idle_bytes}


def peak_bytes() -> int:
    if sys.platform == "linux":  # There, getrusage starts from the parent's peak.
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    # Libraries print, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    server = None
    for line in sys.stdin:
        command, arguments = json.loads(line)
        try:
            server = server or Server(sys.argv[1])
            answer = getattr(server, command)(**arguments)
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
