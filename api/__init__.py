"""A gradient compiler for ONNX. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx_autodiff.compiler.errors import AutodiffError
    from onnx_autodiff.functions import evaluate, export, train
    from onnx_autodiff.gradients import differentiate
    from onnx_autodiff.runtime.check.check import check
    from onnx_autodiff.runtime.step.derivatives import Derivatives
    from onnx_autodiff.runtime.step.trainer import Trainer

__all__ = ["AutodiffError", "Derivatives", "Trainer", "check", "differentiate", "evaluate", "export", "train"]

# Imported on first use, because onnx-ir takes a second to load and `autodiff --help` should not.
_HOMES = {
    "AutodiffError": "compiler.errors",
    "Derivatives": "runtime.step.derivatives",
    "Trainer": "runtime.step.trainer",
    "check": "runtime.check.check",
    "differentiate": "gradients",
    "evaluate": "functions",
    "export": "functions",
    "train": "functions",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
