"""The one place that imports onnxruntime and makes its sessions."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.options import strings
from onnx_autodiff.compiler.shapes.facts import Array

# onnxruntime reads this once, on import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_FATAL_ONLY = 4
_STATUS_CODE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_LOCATION = re.compile(r"\S+\.(?:cc|cpp|h):\d+ (?:[^.']*?::[^()]*\(.*?\)(?: const)?|\w+) ")
_MESSAGE_LENGTH = 400
_CPU = "CPUExecutionProvider"
# The providers with memory of their own. The others read the CPU's.
_DEVICES = {"CUDAExecutionProvider": "cuda", "TensorrtExecutionProvider": "cuda"}

_libraries: ContextVar[tuple[str, ...]] = ContextVar("libraries", default=())

Buffer: TypeAlias = onnxruntime.OrtValue
Libraries: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class RunError(AutodiffError):
    """onnxruntime could not load or run a model."""


class Session:
    """A model on onnxruntime, by default on the CPU.

    `threads=0` leaves their number to onnxruntime. With `arena`, memory is kept for the next run. With
    `prepack`, each product gets a copy of its constant weight, in the layout of its kernel.
    """

    def __init__(
        self,
        model: Path | bytes,
        *,
        threads: int = 0,
        provider: str | None = None,
        optimize: bool = True,
        arena: bool = True,
        prepack: bool = True,
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY  # It warns about every overridable initializer.
        options.intra_op_num_threads = threads
        options.enable_cpu_mem_arena = arena
        options.enable_mem_pattern = False  # Saves a third of the memory, and costs no time.
        # A buffer that is planned for a later tensor is held until then, where the arena would lend it out.
        options.enable_mem_reuse = not arena
        options.add_session_config_entry("session.load_model_format", "ONNX")  # Whatever the file's name.
        # Idle threads would otherwise spin, and take the cores from NumPy between runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.disable_prepacking", str(int(not prepack)))
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        chosen = find_provider(provider)
        with _explained():
            for library in _libraries.get():
                options.register_custom_ops_library(library)
            self._session = onnxruntime.InferenceSession(
                model, options, providers=list(dict.fromkeys([chosen, _CPU])), enable_fallback=False
            )
        if chosen not in self._session.get_providers():
            raise RunError(f"onnxruntime could not start {chosen}. Check its drivers, or use the CPU.")
        self._device = _DEVICES.get(chosen, "cpu")
        accepted = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        self.inputs: dict[str, str] = {port.name: port.type for port in accepted}
        self.outputs: list[str] = [port.name for port in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Every output by name. Feeds that the model has no input for are left out."""
        accepted = {name: value for name, value in feeds.items() if name in self.inputs}
        with _explained():
            return dict(zip(self.outputs, self._session.run(self.outputs, accepted), strict=True))

    def place(self, array: Array) -> Buffer:
        """A copy in the provider's memory."""
        _require_numbers(array)
        with _explained():
            buffer = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, self._device)
            if array.size:
                buffer.update_inplace(np.asarray(array, order="C"))
        return buffer

    def binding(self) -> Binding:
        return Binding(self._session, self._device)


class Binding:
    """A session's inputs and outputs, tied to buffers from one run to the next."""

    def __init__(self, session: onnxruntime.InferenceSession, device: str) -> None:
        self._session, self._device = session, device
        self._binding = session.io_binding()
        self._positions: dict[str, int] = {}
        self._inputs: set[str] = set()

    def feed(self, name: str, buffer: Buffer) -> None:
        with _explained():
            self._binding.bind_ortvalue_input(name, buffer)  # `bind_cpu_input` refuses an initializer.
        self._inputs.add(name)

    def receive(self, name: str, buffer: Buffer) -> None:
        with _explained():
            self._binding.bind_ortvalue_output(name, buffer)
        self._positions.setdefault(name, len(self._positions))

    def run(self, feeds: Mapping[str, Array], fresh: Sequence[str]) -> None:
        """The outputs in `fresh` get new memory. onnxruntime would reuse the last, whatever its shape."""
        for array in feeds.values():
            _require_numbers(array)
        with _explained():
            for name, array in feeds.items():
                self._binding.bind_ortvalue_input(name, Buffer.ortvalue_from_numpy(array, self._device))
            self._inputs.update(feeds)
            for name in fresh:
                self._binding.bind_output(name, self._device)
                self._positions.setdefault(name, len(self._positions))
            self._session.run_with_iobinding(self._binding)

    def buffer(self, name: str) -> Buffer:
        return onnxruntime.OrtValue(self._binding.get_outputs_as_ortvaluevector()[self._positions[name]])

    def result(self, name: str) -> Any:
        """A fresh output, for the caller to keep."""
        buffer = self.buffer(name)
        with _explained():
            if buffer.is_tensor():
                # An input that is also an output comes back in the same memory.
                return np.array(buffer.numpy()) if name in self._inputs else buffer.numpy()
            # Only this call converts sequences and maps.
            return self._binding.copy_outputs_to_cpu()[self._positions[name]]


def _require_numbers(array: Any) -> None:
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OUS":
        raise RunError("onnxruntime binds only tensors of numbers. Feed this model through its `run`.")


@contextlib.contextmanager
def custom_operators(libraries: Libraries) -> Iterator[None]:
    """Give the sessions that are opened meanwhile the operators of these shared libraries."""
    paths = [os.path.abspath(x) for x in strings("custom_ops", [] if libraries is None else libraries)]
    for path in paths:
        try:
            onnxruntime.SessionOptions().register_custom_ops_library(path)
        except Exception as error:
            raise AutodiffError(
                f"Cannot load the operators of '{path}': {_cause(error)}. "
                "--custom-ops takes a shared library that was built for onnxruntime."
            ) from error
    token = _libraries.set(tuple(dict.fromkeys([*_libraries.get(), *paths])))
    try:
        yield
    finally:
        _libraries.reset(token)


def loaded_libraries() -> tuple[str, ...]:
    return _libraries.get()


def write_adapter(factors: Mapping[str, Array], path: Path) -> None:
    """Write an .onnx_adapter, whose tensors feed the inputs of those names."""
    adapter = onnxruntime.AdapterFormat()
    with _explained():
        adapter.set_parameters({name: Buffer.ortvalue_from_numpy(x) for name, x in factors.items()})
        adapter.export_adapter(str(path))


def find_provider(name: str | None) -> str:
    """The full name of an execution provider: `cuda` stands for CUDAExecutionProvider."""
    available: list[str] = onnxruntime.get_available_providers()
    wanted = str(name or _CPU).lower().removesuffix("executionprovider")
    for provider in available:
        if provider.lower().removesuffix("executionprovider") == wanted:
            return provider
    raise AutodiffError(
        f"This onnxruntime has no provider '{name}', only {', '.join(available)}. "
        "Choose one of those, or install a build that has it, such as onnxruntime-gpu."
    )


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no other base class.
        raise RunError(_cause(error)) from error


def _cause(error: Exception) -> str:
    """onnxruntime's message on one line, without its status code and its C++ signatures."""
    message = " ".join(str(error).split())[: 10 * _MESSAGE_LENGTH]
    message = _SOURCE_LOCATION.sub("", _STATUS_CODE.sub("", message))
    return message[:_MESSAGE_LENGTH].rstrip(". ") or type(error).__name__
