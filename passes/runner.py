"""Runs the stages of one compile: times them, dumps their models, explains their failures."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.diagnostics import blaming_malformed_nodes
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.atomic import staged
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.files.save import data_path, write_model
from onnx_autodiff.compiler.graph.graphs import all_nodes
from onnx_autodiff.passes.base.results import Emitted, Gradients, Program, TrainingModel

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class StageReport:
    # From 1. Loading the file is stage 0.
    number: int
    name: str
    seconds: float
    nodes: int


class Runner:
    """`run(stage, *arguments)` returns what the stage does.

    After each stage, `watch` gets its report, and its models are written into the folder `dump`.
    """

    def __init__(
        self, source: Source, watch: Callable[[StageReport], None] | None = None, dump: Path | None = None
    ) -> None:
        self._source, self._watch, self._dump = source, watch, dump
        self._context: Context | None = None
        self._models: dict[str, ir.Model | None] = {".onnx": source.model}
        self._number = 0
        self._write("load")

    def __call__(
        self, stage: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        start = time.perf_counter()
        with blaming_malformed_nodes(self._source.model):
            result = stage(*args, **kwargs)
        seconds, name = time.perf_counter() - start, stage.__name__.replace("_", " ")
        match result:
            case Program(context):
                self._context = context
            case (TrainingModel() as training) | Emitted(training):
                self._models |= {
                    ".backward.onnx": training.backward_model,
                    ".update.onnx": training.update_model,
                }
        if self._context is not None:
            self._context.forget_analyses()
        self._number += 1
        if self._watch is not None:
            nodes = {node for model in self._models.values() if model for node in all_nodes(model)}
            nodes.update(result.backward.graph.all_nodes() if isinstance(result, Gradients) else ())
            self._watch(StageReport(self._number, name, seconds, len(nodes)))
        self._write(name)
        return result

    def _write(self, stage: str) -> None:
        if (folder := self._dump) is None:
            return
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise AutodiffError(
                f"Cannot create '{folder}': {error.strerror}. Give --dump a folder."
            ) from error
        for suffix, model in self._models.items():
            if model is not None:
                path = folder / f"{self._number:02}-{stage.replace(' ', '-')}{suffix}"
                with staged([path, data_path(path)], inputs=self._source.files) as drafts:
                    write_model(model, drafts[path], external=self._source.external)
