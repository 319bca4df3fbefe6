"""The other runtimes. Each trial has a child process, so that a crash or a hang is one verdict.

A child gets a folder with `trial.json` and `in<i>.safetensors`, and writes `out<i>.safetensors` there.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from trials import Trial
from verdicts import Outcome, Verdict

HERE = Path(__file__).resolve().parent
BROWSER_EXAMPLE = HERE.parents[1] / "examples/web"


class Unavailable(Exception):
    """A runtime is not installed, and cannot be."""


@dataclass(frozen=True)
class Engine:
    title: str
    command: list[str | Path]

    def judge(self, trial: Trial, seconds: float) -> Verdict:
        folder = trial.folder / self.title
        _write(trial, folder)
        try:
            done = subprocess.run(
                [*self.command, folder],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=seconds,
                env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
            )
        except subprocess.TimeoutExpired:
            return Verdict(Outcome.FAILS, f"it reached the time limit of {seconds:g} s")
        if done.returncode < 0:
            return Verdict(Outcome.FAILS, f"its process crashed ({signal.strsignal(-done.returncode)})")
        if done.returncode:
            return Verdict(Outcome.FAILS, done.stderr.strip().rpartition("\n")[2])
        results = [load_file(folder / f"out{i}.safetensors") for i in range(len(trial.feeds))]
        fault = next(trial.faults(results), None)
        return Verdict(Outcome.OK) if fault is None else Verdict(Outcome.WRONG, fault)


def _write(trial: Trial, folder: Path) -> None:
    folder.mkdir(parents=True)
    model, *data = map(str, trial.files)
    described = {"model": model, "data": data, "runs": len(trial.feeds), "state": trial.state}
    (folder / "trial.json").write_text(json.dumps(described))
    for i, feeds in enumerate(trial.feeds):
        save_file({name: np.array(x, order="C") for name, x in feeds.items()}, folder / f"in{i}.safetensors")


def web(cache: Path) -> Engine:
    node, npm = shutil.which("node"), shutil.which("npm")
    if not (node and npm):
        raise Unavailable("onnxruntime-web needs Node.js and npm. Install them, or pass --runtimes openvino.")
    wanted, stamp = (BROWSER_EXAMPLE / "package.json").read_text(), cache / "installed.json"
    if not stamp.exists() or stamp.read_text() != wanted:
        cache.mkdir(parents=True, exist_ok=True)
        (cache / "package.json").write_text(wanted)
        quietly = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock", "--no-update-notifier"]
        done = subprocess.run([npm, "install", *quietly], cwd=cache, capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"npm could not install onnxruntime-web:\n{done.stderr}")
        stamp.write_text(wanted)
    shutil.copy(BROWSER_EXAMPLE / "safetensors.js", cache)
    script = shutil.copy(HERE / "on_web.mjs", cache.absolute())
    version = json.loads(wanted)["dependencies"]["onnxruntime-web"]
    return Engine(f"onnxruntime-web {version}", [node, script])


def openvino(cache: Path) -> Engine:
    try:
        return Engine(f"OpenVINO {metadata.version('openvino')}", [sys.executable, HERE / "on_openvino.py"])
    except metadata.PackageNotFoundError:
        raise Unavailable(
            "OpenVINO needs the `runtimes` extra. Install it, or pass --runtimes web."
        ) from None


ENGINES = {"web": web, "openvino": openvino}
