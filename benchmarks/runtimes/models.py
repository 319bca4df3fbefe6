"""The models to try, and the inputs to try them on."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_autodiff import AutodiffError
from onnx_autodiff.compiler.files.load import Source, load_model
from onnx_autodiff.runtime.check.inputs import synthetic
from onnx_autodiff.runtime.check.inputs.user import conform
from onnx_autodiff.runtime.data.readers import read_arrays
from onnx_autodiff.runtime.engine.ort import RunError, Session

Arrays = dict[str, np.ndarray]


@dataclass
class ModelUnderTest:
    """A case file is keyed by input names, or by `in/INPUT`, `seed/OUTPUT` and `grad/TENSOR`."""

    name: str
    path: Path
    case_files: list[Path]

    @cached_property
    def source(self) -> Source:
        return load_model(self.path)

    @cached_property
    def session(self) -> Session:
        return Session(self.path, threads=1)

    @cached_property
    def feeds(self) -> list[Arrays]:
        ports = list(self.source.model.graph.inputs)
        required = [port for port in ports if not port.is_initializer()]
        if not self._cases:
            return [self._synthetic(required)]
        names = [port.name for port in required]
        return [conform(_section(case, "in/") or case, ports, names) for case in self._cases]

    @cached_property
    def outputs(self) -> list[Arrays]:
        return [self.session.run(feeds) for feeds in self.feeds]

    def named(self, prefix: str) -> list[str]:
        """Return the tensors that the cases list under this prefix."""
        return list(_section(self._cases[0], prefix)) if self._cases else []

    @cached_property
    def _cases(self) -> list[Arrays]:
        return [read_arrays(path) for path in self.case_files]

    def _synthetic(self, ports: list[ir.Value]) -> Arrays:
        problem = "its results are not finite"
        for recipe in synthetic.recipes(ports):
            feeds = synthetic.synthesise(ports, recipe)
            try:
                if not any(map(_has_nan, self.session.run(feeds).values())):
                    return feeds
            except RunError as error:
                problem = str(error)
        raise AutodiffError(f"It does not run on synthetic inputs ({problem}). Give it --inputs.")


def _has_nan(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and bool(np.isnan(value).any())


def _section(case: Arrays, prefix: str) -> Arrays:
    return {key.removeprefix(prefix): value for key, value in case.items() if key.startswith(prefix)}


def find_models(locations: list[Path], inputs: Path | None) -> list[ModelUnderTest]:
    models: dict[str, ModelUnderTest] = {}
    for path in dict.fromkeys(path.absolute() for location in locations for path in _models_at(location)):
        has_own_folder = path.name == "model.onnx"
        name = path.parent.name if has_own_folder else path.stem
        stored = sorted(path.parent.glob("case*.npz")) if has_own_folder else []
        name = str(path) if name in models else name
        models[name] = ModelUnderTest(name, path, [inputs] if inputs else stored)
    return list(models.values())


def _models_at(location: Path) -> list[Path]:
    found = [location] if location.is_file() else sorted(location.rglob("*.onnx"))
    if not found:
        raise AutodiffError(f"'{location}' is neither a model nor a folder that holds an .onnx file.")
    return found
