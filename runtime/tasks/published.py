"""A model as it was published: its file, its companions, and what they say about it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.compiler.files.load import Source, load_model
from onnx_autodiff.compiler.hub.companions import Companions, find_companions
from onnx_autodiff.compiler.hub.location import Location, locate
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.adapt.modes import set_for_inference
from onnx_autodiff.runtime.data.filling import Ports, detached, has_cache
from onnx_autodiff.runtime.engine.ort import Session

_CAUSAL_ARCHITECTURES = ("ForCausalLM", "LMHeadModel")


@dataclass(frozen=True)
class Published:
    location: Location
    companions: Companions
    # The model's own files, the .onnx first.
    files: Sequence[Path]
    ports: Ports

    @classmethod
    def open(
        cls, model: str | os.PathLike[str], processor: str | None, *, quiet: bool
    ) -> tuple[Published, ir.Model]:
        """Return the record, and the loaded model for a first look."""
        location = locate(model, quiet=quiet)
        source = load_model(location.file)
        ports = {str(x.name): detached(x) for x in source.model.graph.inputs}
        return cls(
            location, find_companions(location, processor, quiet=quiet), source.files, ports
        ), source.model

    def load(self) -> Source:
        """Return a fresh copy, for a compile to use up."""
        return load_model(self.location.file)

    def session(self) -> Session:
        """Return the model for inference, for a few runs. Its weights are mapped, and never held twice."""
        source = self.load()
        set_for_inference(source.model)
        return Session(source.model, threads=1, optimize=False, arena=False, prepack=False)

    def with_ties(self, options: Options, *, for_text: bool) -> Options:
        """Return `options` with the embeddings tied, if the companions say so and may."""
        is_tied = (for_text or self.location.is_folder) and self.companions.ties_embeddings
        return replace(options, tie_embeddings=is_tied)

    @property
    def is_causal(self) -> bool:
        """Whether its inputs or its configuration say that a token sees only those before it."""
        architectures = self.companions.config.get("architectures") or ()
        return has_cache(self.ports) or any(str(x).endswith(_CAUSAL_ARCHITECTURES) for x in architectures)

    @property
    def width(self) -> int | None:
        return self._size("hidden_size", "n_embd", "d_model", "dim")

    @property
    def head_size(self) -> int | None:
        heads = self._size("num_attention_heads", "n_head")
        return self._size("head_size", "head_dim") or (self.width // heads if self.width and heads else None)

    def _size(self, *keys: str) -> int | None:
        decoder = self.companions.json("genai_config.json").get("model", {}).get("decoder", {})
        found = (settings.get(key) for settings in (decoder, self.companions.config) for key in keys)
        return next((size for size in found if isinstance(size, int) and size > 0), None)
