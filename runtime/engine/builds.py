"""Imports onnxruntime. Its builds all install into one folder, where a second spoils the first."""

from __future__ import annotations

import importlib.metadata
import os

from onnx_autodiff.compiler.errors import AutodiffError

CPU_BUILD = "onnxruntime"


def installed_builds() -> list[str]:
    return sorted(set(importlib.metadata.packages_distributions().get(CPU_BUILD, ())))


def way_to(build: str | None = None) -> str:
    """Return how to be left with `build` alone. By default that is the one that is not the CPU's."""
    builds = installed_builds()
    wanted = build or next((name for name in builds if name != CPU_BUILD), CPU_BUILD)
    cause = f"{' and '.join(builds)} are installed over each other. " if len(builds) > 1 else ""
    removal = f"pip uninstall -y {' '.join(builds)} && " if builds else ""
    return f"{cause}Run: {removal}pip install {wanted}"


# onnxruntime reads this once, on import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

try:
    # Removing one of two builds leaves a folder that imports, and is empty.
    from onnxruntime import InferenceSession as InferenceSession
except ImportError as error:
    raise AutodiffError(f"onnxruntime cannot be imported ({error}). {way_to()}") from error

import onnxruntime as onnxruntime  # noqa: E402
