"""The libraries that only some jobs need."""

from __future__ import annotations

from importlib.util import find_spec

from onnx_autodiff.compiler.errors import AutodiffError


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raise an error that says what to install, unless `module` can be imported."""
    if find_spec(module) is None:
        raise AutodiffError(f"{purpose} needs {module}: pip install '.[{extra}]' in a clone.")
