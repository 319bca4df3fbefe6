"""`--provider NAME[,key=value...]`: an execution provider, built in or from a plugin, on one device."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.runtime.engine.builds import installed_builds, onnxruntime, way_to

CPU = "CPUExecutionProvider"
_SUFFIX = "executionprovider"
_ON_CUDA = ("cuda", "tensorrt", "nvtensorrtrtx")
# What onnxruntime calls the memory of each provider that a tensor can stay in between runs.
_MEMORY = {**dict.fromkeys((*_ON_CUDA, "rocm"), "cuda"), "cann": "cann", "dml": "dml", "webgpu": "webgpu"}
# The option that chooses the device, for the providers that have several.
_DEVICE_OPTIONS = dict.fromkeys((*_MEMORY, "migraphx"), "device_id") | {"webgpu": "adapterIndex"}
_BUILDS = {
    **dict.fromkeys(("cuda", "tensorrt"), "onnxruntime-gpu"),
    **{name: f"onnxruntime-{name}" for name in ("openvino", "qnn")},
    "dml": "onnxruntime-directml",
}


@dataclass(frozen=True)
class Provider:
    name: str = CPU
    options: Mapping[str, str] = field(default_factory=dict)
    device_id: int = 0
    # A plugin's device.
    device: Any = None

    @property
    def memory(self) -> str:
        return _MEMORY.get(_short(self.name), "cpu")

    @property
    def memory_id(self) -> int:
        return 0 if self.memory in ("cpu", "webgpu") else self.device_id

    @property
    def reuses_bindings(self) -> bool:
        """Whether it works on a bound buffer itself. The others copy one from the host as it is bound."""
        return self.name == CPU or (self.memory == "cuda" and self.device is None)


def is_cpu(text: str | None) -> bool:
    return text is None or _short(str(text).partition(",")[0]) == "cpu"


def find_provider(text: str | None, local_rank: int = 0) -> Provider:
    """Return the provider: `cuda` stands for CUDAExecutionProvider. Each rank of a machine gets a device."""
    given, *settings = str(text or CPU).split(",")
    name, options = _short(given), _options(settings)
    chosen = options.pop("device_id", None)
    if chosen is not None and not chosen.isdecimal():
        raise UsageError(f"--provider device_id is a number from 0 up, not '{chosen}'.")
    number = local_rank * (name in _DEVICE_OPTIONS) if chosen is None else int(chosen)
    if name in _ON_CUDA:
        onnxruntime.preload_dlls()  # It finds CUDA and cuDNN in pip's nvidia packages.
    if name == "webgpu" and number:
        options.setdefault(_DEVICE_OPTIONS[name], str(number))
    if name in _built_in():
        if name == "webgpu" and chosen is not None and number:
            raise AutodiffError(
                f"This build would ignore device {number}: only WebGPU's plugin can choose one."
            )
        if name != "webgpu" and (number or chosen is not None) and name != "cpu":
            options["device_id"] = str(number)
        return Provider(_built_in()[name], options, number)
    devices, index = _plugin_devices(name, given.strip()), 0 if name == "webgpu" else number
    if index >= len(devices):
        raise AutodiffError(
            f"The provider '{name}' has {len(devices)} devices, and device {index} is asked for."
        )
    return Provider(devices[index].ep_name, options, number, devices[index])


def _short(name: str) -> str:
    return name.strip().lower().removesuffix(_SUFFIX)


def _options(settings: list[str]) -> dict[str, str]:
    pairs = [setting.partition("=") for setting in settings if setting.strip()]
    if wrong := [key for key, equals, _ in pairs if not equals]:
        raise UsageError(f"--provider takes NAME[,key=value...], and '{wrong[0]}' has no value.")
    return {key.strip(): value.strip() for key, _, value in pairs}


@functools.cache
def _built_in() -> dict[str, str]:
    """Asked for once, because a plugin is listed too after it has been loaded."""
    return {_short(name): name for name in onnxruntime.get_available_providers()}


@functools.cache
def _plugin_devices(name: str, given: str) -> list[Any]:
    module = f"onnxruntime_ep_{name}"
    if not module.isidentifier() or importlib.util.find_spec(module) is None:
        present = ", ".join(_built_in().values())
        raise AutodiffError(f"This onnxruntime has no provider '{given}', only {present}. {_advice(name)}")
    plugin = importlib.import_module(module)
    if plugin.get_ep_name() not in onnxruntime.get_available_providers():
        try:
            onnxruntime.register_execution_provider_library(module, plugin.get_library_path())
        except Exception as error:  # onnxruntime's errors share no other base class.
            raise AutodiffError(
                f"Cannot load {module} into onnxruntime {onnxruntime.__version__}: {error}. Upgrade both."
            ) from error
    if not (devices := [x for x in onnxruntime.get_ep_devices() if x.ep_name == plugin.get_ep_name()]):
        raise AutodiffError(f"{module} finds no device. Check the GPU's driver; docs/runtimes.md has more.")
    return devices


def _advice(name: str) -> str:
    if name == "webgpu":
        return "To get it, run pip install '.[webgpu]' in a clone."
    if name in _BUILDS or len(installed_builds()) > 1:
        return way_to(_BUILDS.get(name))
    return "Choose one of those, or install a build or a plugin that has it."
