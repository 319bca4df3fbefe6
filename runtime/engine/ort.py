"""Sessions of onnxruntime, and the buffers that stay bound to them."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.save import write_model
from onnx_autodiff.compiler.options import strings
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.runtime.engine.builds import onnxruntime as onnxruntime
from onnx_autodiff.runtime.engine.providers import CPU, Provider

_FATAL_ONLY = 4
_STATUS_CODE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_LOCATION = re.compile(r"\S+\.(?:cc|cpp|h):\d+ (?:[^.']*?::[^()]*\(.*?\)(?: const)?|\w+) ")
_MESSAGE_LENGTH = 400
_RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
_TOO_NEW = re.compile(r"Unsupported model IR version: \d+.*?\d+|Current official support for .* opset \d+")
_libraries: ContextVar[tuple[str, ...]] = ContextVar("libraries", default=())

Libraries: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class RunError(AutodiffError):
    """onnxruntime could not load or run a model."""


class TooNew(RunError):
    """The model's opset or IR version is beyond the installed onnxruntime's."""


class Session:
    """A model on onnxruntime, by default on the CPU.

    `threads=0` leaves their number to onnxruntime. With `arena`, memory is kept for the next run. With
    `prepack`, each product gets a copy of its constant weight, in the layout of its kernel. An `ir.Model`
    passes through a file with external data, which onnxruntime maps, and so never holds twice.
    """

    def __init__(
        self,
        model: Path | bytes | ir.Model,
        *,
        threads: int = 0,
        provider: Provider | None = None,
        optimize: bool = True,
        arena: bool = True,
        prepack: bool = True,
    ) -> None:
        self.provider = provider or Provider()
        self._holders = weakref.WeakSet[Buffer | Binding]()
        self._session: Any = None
        self._folder: str | None = None
        _open_sessions.add(self)
        options = _options(threads, optimize=optimize, arena=arena, prepack=prepack)
        try:
            if isinstance(model, ir.Model):
                self._folder = tempfile.mkdtemp(prefix="autodiff-session-")
                model = write_model(model, Path(self._folder, "model.onnx"), external=True)[0]
            with _explained():
                self._session = _start(model, options, self.provider)
        except RunError as error:
            if not self.provider.device_id:
                raise
            advice = (
                f"This was on device {self.provider.device_id}; with device_id=0, all ranks share the first"
            )
            raise type(error)(f"{error}. {advice}") from error
        finally:
            self._remove_files()
        if self.provider.name not in self._session.get_providers():
            raise RunError(
                f"onnxruntime could not start {self.provider.name}. Check its drivers, or use the CPU."
            )
        accepted = [*self._session.get_inputs(), *self._session.get_overridable_initializers()]
        self.inputs: dict[str, str] = {port.name: port.type for port in accepted}
        self.outputs: list[str] = [port.name for port in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Every output by name. Feeds that the model has no input for are left out."""
        accepted = {
            name: x.value if isinstance(x, Buffer) else x for name, x in feeds.items() if name in self.inputs
        }
        with _explained():
            return dict(zip(self.outputs, self._session.run(self.outputs, accepted), strict=True))

    def place(self, array: Array, *, on_host: bool = False) -> Buffer:
        """A copy in the provider's memory, if its buffers can be written, and otherwise on the host."""
        _require_numbers(array)
        provider = self.provider if self.provider.reuses_bindings and not on_host else Provider()
        with _explained():
            value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(
                array.shape, array.dtype, provider.memory, provider.memory_id
            )
            if array.size:
                value.update_inplace(np.asarray(array, order="C"))
        return Buffer(self, value)

    def nodes_on_cpu(self) -> list[tuple[str, str]] | None:
        """The name and operator of each node that the provider left, if this onnxruntime tells (1.24 on)."""
        if not hasattr(self._session, "get_provider_graph_assignment_info"):
            return None
        parts = self._session.get_provider_graph_assignment_info()
        return [(x.name, x.op_type) for part in parts if part.ep_name == CPU for x in part.get_nodes()]

    def close(self) -> None:
        """Free it. What lies on the device must go first: its allocator goes with the session.

        Python keeps to no such order in a cycle or at exit, and the process would crash.
        """
        for holder in list(self._holders):
            holder.release()
        self._session = None
        self._remove_files()

    __del__ = close

    def _remove_files(self) -> None:
        """Windows keeps a file for as long as it is mapped, so this is tried after loading and at the end."""
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


def _options(threads: int, *, optimize: bool, arena: bool, prepack: bool) -> Any:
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
    if _RELEASE < (1, 29):  # It crashes on a float16 input with a default, which a source may have.
        options.add_session_config_entry(
            "optimization.disable_specified_optimizers", "FuseFp16InitializerToFp32NodeTransformer"
        )
    return options


def _start(model: Path | bytes, options: Any, provider: Provider) -> Any:
    for library in _libraries.get():
        options.register_custom_ops_library(library)
    if provider.name != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if provider.device is not None:
        options.add_provider_for_devices([provider.device], dict(provider.options))
        return onnxruntime.InferenceSession(model, options, enable_fallback=False)
    providers = [(provider.name, dict(provider.options)), *[CPU] * (provider.name != CPU)]
    return onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)


_open_sessions = weakref.WeakSet[Session]()


@atexit.register
def _close_sessions() -> None:
    for session in list(_open_sessions):
        session.close()


class Buffer:
    """A tensor that onnxruntime holds. One on a device keeps its session open, and ends with it."""

    def __init__(self, session: Session, value: Any) -> None:
        self.value = value
        self._session = None if value.device_name() == "cpu" else session
        if self._session is not None:
            session._holders.add(self)

    @property
    def is_on_device(self) -> bool:
        return self._session is not None

    def read(self) -> Array:
        """Return a copy."""
        if self._session is None:
            return np.array(self.value.numpy())
        with _explained():
            # WebGPU has no other way back.
            binding = self._session._session.io_binding()
            binding.bind_ortvalue_output(self._session.outputs[0], self.value)
            return np.asarray(binding.copy_outputs_to_cpu()[0])

    def release(self) -> None:
        self.value = None


class Binding:
    """A session's inputs and outputs, tied to buffers from one run to the next."""

    def __init__(self, session: Session) -> None:
        self._binding, self._session = session._session.io_binding(), session
        self._positions: dict[str, int] = {}
        self._inputs: set[str] = set()
        session._holders.add(self)

    def feed(self, name: str, buffer: Buffer) -> None:
        with _explained():
            self._binding.bind_ortvalue_input(name, buffer.value)  # `bind_cpu_input` refuses an initializer.
        self._inputs.add(name)

    def receive(self, name: str, buffer: Buffer) -> None:
        with _explained():
            self._binding.bind_ortvalue_output(name, buffer.value)
        self._positions.setdefault(name, len(self._positions))

    def run(self, feeds: Mapping[str, Array], on_host: Sequence[str], on_device: Sequence[str] = ()) -> None:
        """These outputs get new memory. onnxruntime would reuse the last, whatever its shape."""
        for array in feeds.values():
            _require_numbers(array)
        provider = self._session.provider
        places = dict.fromkeys(on_host, ("cpu", 0)) | dict.fromkeys(
            on_device, (provider.memory, provider.memory_id)
        )
        with _explained():
            for name, array in feeds.items():
                self._binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
            self._inputs.update(feeds)
            for name, place in places.items():
                self._binding.bind_output(name, *place)
                self._positions.setdefault(name, len(self._positions))
            self._session._session.run_with_iobinding(self._binding)

    def buffers(self, names: Sequence[str]) -> list[Buffer]:
        """Fresh outputs, where they lie. `get_outputs` would keep the whole binding alive with each."""
        values = self._binding.get_outputs_as_ortvaluevector() if names else ()
        return [Buffer(self._session, onnxruntime.OrtValue(values[self._positions[x]])) for x in names]

    def result(self, name: str) -> Any:
        """A fresh output on the host, for the caller to keep."""
        value = onnxruntime.OrtValue(self._binding.get_outputs_as_ortvaluevector()[self._positions[name]])
        with _explained():
            if value.is_tensor():
                # An input that is also an output comes back in the same memory.
                return np.array(value.numpy()) if name in self._inputs else value.numpy()
            # Only this call converts sequences and maps.
            return self._binding.copy_outputs_to_cpu()[self._positions[name]]

    def release(self) -> None:
        self._binding = None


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
        adapter.set_parameters(
            {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in factors.items()}
        )
        adapter.export_adapter(str(path))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no other base class.
        if limit := _TOO_NEW.search(str(error)):
            raise TooNew(
                f"The model is too new for onnxruntime {onnxruntime.__version__} ({limit[0]}). "
                "Upgrade onnxruntime, or export the model for an older version"
            ) from error
        raise RunError(_cause(error)) from error


def _cause(error: Exception) -> str:
    """onnxruntime's message on one line, without its status code and its C++ signatures."""
    message = " ".join(str(error).split())[: 10 * _MESSAGE_LENGTH]
    message = _SOURCE_LOCATION.sub("", _STATUS_CODE.sub("", message))
    return message.removeprefix("was false. ")[:_MESSAGE_LENGTH].rstrip(". ") or type(error).__name__
