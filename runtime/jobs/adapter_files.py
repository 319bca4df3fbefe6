"""Writes what `--save-adapter` asks for: PEFT's folder, or onnxruntime's file with its base model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx_autodiff.compiler.errors import UsageError
from onnx_autodiff.compiler.files.atomic import require_writable, staged
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.files.save import data_path, write_model
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.adapt.export import export_base, export_peft
from onnx_autodiff.passes.adapt.peft_files import peft_files, write_peft
from onnx_autodiff.runtime.engine.ort import write_adapter

_OTHER_FILES = (".safetensors", ".onnx", ".bin", ".pt", ".npz", ".json", ".gguf")


@dataclass(frozen=True)
class AdapterFiles:
    path: Path

    def require_writable(self, options: Options, inputs: Iterable[Path]) -> None:
        if options.lora is None:
            raise UsageError("--save-adapter needs the adapters of --lora or --adapter.")
        if self.path.suffix.lower() in _OTHER_FILES:
            raise UsageError(f"--save-adapter takes a folder or a FILE.onnx_adapter, not '{self.path}'.")
        require_writable(self._targets, list(inputs), make_parents=True)

    def write(
        self, source: Source, options: Options, state: Mapping[str, Array], inputs: Iterable[Path], name: str
    ) -> list[Path]:
        """Write everything or nothing, and return the files. `name` is the model's, as the user gave it."""
        with staged(self._targets, inputs=inputs, make_parents=True) as drafts:
            first, second, *_ = drafts.values()
            if self._is_onnxruntimes:
                base, factors = export_base(source, options, state)
                write_adapter(factors, first)
                write_model(base, second, external=source.external)
            else:
                write_peft(export_peft(source, options, state), first, second, name)
            return [target for target, draft in drafts.items() if draft.exists()]

    @property
    def _is_onnxruntimes(self) -> bool:
        return self.path.suffix.lower() == ".onnx_adapter"

    @property
    def _targets(self) -> list[Path]:
        if not self._is_onnxruntimes:
            return peft_files(self.path)
        base = self.path.with_suffix(".base.onnx")
        return [self.path, base, data_path(base)]
