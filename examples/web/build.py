"""Puts the page, its npm packages, the training steps and the digits into a folder for a web server.

python examples/web/build.py build/web
python -m http.server --bind 127.0.0.1 --directory build/web
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from onnx_autodiff.cli.main import main as autodiff

SOURCE = Path(__file__).resolve().parent
FIXTURES = SOURCE.parent.parent / "fixtures"
# onnxruntime-web cannot override an initializer, so the weights must be inputs.
STEP_FLAGS = ["--loss", "cross-entropy", "--optimizer", "adamw,lr=4e-3", "--weights", "inputs", "--quiet"]
STEPS = {"step.onnx": [], "step.gpu.onnx": ["--tune", "gpu"]}  # For WebAssembly, and for WebGPU.
NPM_FLAGS = ["--prefer-offline", "--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path, help="the folder to write")
    site = parser.parse_args().site
    npm = shutil.which("npm") or sys.exit(
        "The page needs packages from npm. Install Node.js, which includes it."
    )

    shutil.copytree(SOURCE, site, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.py"))
    with subprocess.Popen([npm, "install", *NPM_FLAGS], cwd=site) as install:  # It runs while we compile.
        statuses = [
            autodiff([str(FIXTURES / "digits.onnx"), "-o", str(site / name), *STEP_FLAGS, *flags])
            for name, flags in STEPS.items()
        ]
    if install.returncode or any(statuses):
        sys.exit(1)  # The command has said why.
    for name in "digits_train", "digits_held_out":
        (site / f"{name}.safetensors").write_bytes(save(dict(np.load(FIXTURES / f"{name}.npz"))))


if __name__ == "__main__":
    main()
