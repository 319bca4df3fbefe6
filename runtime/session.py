"""The one place that imports onnxruntime and makes its sessions."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx_autodiff.compiler.errors import AutodiffError

# onnxruntime reads this once, on import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_FATAL_ONLY = 4
_STATUS_CODE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_LOCATION = re.compile(r"\S+\.(?:cc|cpp|h):\d+ (?:[^.']*?::[^()]*\(.*?\)(?: const)?|\w+) ")
_MESSAGE_LENGTH = 400


class RunError(AutodiffError):
    """onnxruntime could not load or run a model."""


class Session:
    """A model on onnxruntime's CPU provider.

    `threads=0` leaves their number to onnxruntime. With `arena`, memory is kept for the next run.
    """

    def __init__(
        self, model: Path | bytes, *, threads: int = 0, optimize: bool = True, arena: bool = True
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY  # It warns about every overridable initializer.
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = arena
        options.enable_mem_pattern = False  # Saves a third of the memory, and costs no time.
        options.add_session_config_entry("session.load_model_format", "ONNX")  # Whatever the file's name.
        # Idle threads would otherwise spin, and take the cores from NumPy between runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # Its errors share no other base class.
            raise RunError(_cause(error)) from error
        accepted = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        self.inputs: dict[str, str] = {port.name: port.type for port in accepted}
        self.outputs: list[str] = [port.name for port in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Every output by name. Feeds that the model has no input for are left out."""
        accepted = {name: value for name, value in feeds.items() if name in self.inputs}
        try:
            return dict(zip(self.outputs, self._session.run(self.outputs, accepted), strict=True))
        except Exception as error:
            raise RunError(_cause(error)) from error


def _cause(error: Exception) -> str:
    """onnxruntime's message on one line, without its status code and its C++ signatures."""
    message = " ".join(str(error).split())[: 10 * _MESSAGE_LENGTH]
    message = _SOURCE_LOCATION.sub("", _STATUS_CODE.sub("", message))
    return message[:_MESSAGE_LENGTH].rstrip(". ") or type(error).__name__
