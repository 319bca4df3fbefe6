"""The result of a compile: all that the commands and the runtime get to see."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.base.results import Closing, Examples, Origin, Sharing, Shortcuts


@dataclass(frozen=True)
class Tensor:
    name: str
    alias: str | None
    type: str
    # A dynamic size is its name, or None.
    shape: list[int | str | None] | None

    @classmethod
    def of(cls, value: ir.Value, aliases: Mapping[str, str]) -> Tensor:
        name = value.name or ""
        known = value if value.shape is not None else declare(ir.Value(type=value.type), facts_of(value))
        shape = None if known.shape is None else [n if isinstance(n, int) else n.value for n in known.shape]
        return cls(name, aliases.get(name), _type_name(known.type), shape)

    @property
    def size(self) -> int | None:
        numbers = [size for size in self.shape or () if isinstance(size, int)]
        return math.prod(numbers) if numbers == self.shape else None

    @property
    def label(self) -> str:
        return f"{self.alias} ({self.name})" if self.alias else self.name

    @property
    def signature(self) -> str:
        if self.shape is None:
            return self.type
        return f"{self.type}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


@dataclass(frozen=True)
class TyingCandidates:
    """What `--tie` and `--untie` could still do for the weights that are trained."""

    copies: dict[str, Origin] = field(default_factory=dict)
    # Each weight that serves several layers, and how many.
    shared: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Choice:
    """Which tensors get gradients, and why the other weights do not."""

    wrt: Sequence[Tensor]
    left_out: Mapping[str, str]
    doubtful: Mapping[str, str]
    aliases: Mapping[str, str]
    sharing: Sharing
    tying_candidates: TyingCandidates


@dataclass(frozen=True)
class Compiled:
    model: ir.Model
    # What `--backward` or `--update` split off.
    backward_model: ir.Model | None
    update_model: ir.Model | None
    # Under `--accumulate`, what applies a last, short window.
    closing: Closing | None
    manifest: Manifest
    # With `weights="inputs"`, the values that the optional inputs would have had.
    defaults: Mapping[str, ir.TensorProtocol]
    options: Options
    choice: Choice
    # The names of the inputs that `--loss` added, and of the state that is running statistics.
    loss_inputs: Sequence[str]
    statistics: Sequence[str]
    has_accuracy: bool
    # Every file that was read, the model's own first, and whether that has external data.
    files: Sequence[Path]
    external: bool
    warnings: Sequence[str]
    shortcuts: Shortcuts
    examples: Examples | None

    @property
    def models(self) -> list[ir.Model]:
        return [model for model in (self.model, self.backward_model, self.update_model) if model is not None]

    @property
    def data_inputs(self) -> list[ir.Value]:
        """The inputs that replicas may be fed differently."""
        if self.shortcuts.prefix is not None:
            return list(self.shortcuts.prefix.ports)
        shared = {*(x.name for x in self.choice.wrt), *self.manifest.state, self.manifest.learning_rate}
        return [x for x in self.model.graph.inputs if x.name not in shared]

    @property
    def required_inputs(self) -> list[Tensor]:
        """What the user must supply to the models, apart from what comes out of them."""
        provided = {value.name for value in self.model.graph.outputs if value.producer()} | set(self.defaults)
        ports = (value for model in self.models for value in model.graph.inputs if not value.is_initializer())
        return list(
            {x.name: Tensor.of(x, self.choice.aliases) for x in ports if x.name not in provided}.values()
        )


def _type_name(kind: ir.TypeProtocol | None) -> str:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        container = "sequence" if isinstance(kind, ir.SequenceType) else "optional"
        return f"{container} of {_type_name(kind.elem_type)}"
    return "unknown" if kind is None or kind.dtype is None else kind.dtype.name.lower()
