"""One compile, as it is handed from pass to pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from onnx_autodiff.compiler.context import Context
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.graphs import all_graphs
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.reverse import Backward


@dataclass
class Selection:
    """Tensors of the top graph."""

    wrt: list[ir.Value] = field(default_factory=list)
    of: list[ir.Value] = field(default_factory=list)
    stopped: list[ir.Value] = field(default_factory=list)
    # Why each weight or matched tensor that gets no gradient gets none.
    left_out: dict[str, str] = field(default_factory=dict)
    # Why each weight that is trained by default may be no learned one.
    doubtful: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Origin:
    """The weight whose values another one has."""

    original: str
    transposed: bool = False


@dataclass
class Sharing:
    """What `--tie` and `--untie` did."""

    # Each copy that is now computed from its original.
    tied: dict[str, Origin] = field(default_factory=dict)
    # Each new weight, and the one that it was split from.
    untied: dict[str, str] = field(default_factory=dict)


@dataclass
class Accidents:
    """What `--tie` and `--untie` could still do for the weights that are trained."""

    copies: dict[str, Origin] = field(default_factory=dict)
    # Each weight that serves several layers, and how many.
    shared: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class LossTerm:
    """One scalar of the loss. Of one that is not built in, neither of the other two is known."""

    value: ir.Value
    # What a mean divides by.
    count: ir.Value | None = None
    is_sum: bool = False


@dataclass(frozen=True)
class LossPart:
    """Terms of the loss that accumulate together, because their counts are in a fixed proportion."""

    # None for those whose runs all weigh the same.
    count: ir.Value | None
    # None where the part is the whole loss.
    backward: Backward | None = None


@dataclass
class UpdatePlan:
    """What the update has to know about the forward graph."""

    undecayed: list[ir.Value] = field(default_factory=list)
    parts: list[LossPart] = field(default_factory=lambda: [LossPart(None)])
    # Each weight that a run may not use, with the bool scalar that says whether it did.
    reached: dict[ir.Value, ir.Value] = field(default_factory=dict)
    # All that it reads of a run: replicas average the gradients, and add up the counts.
    gradients: list[ir.Value] = field(default_factory=list)
    counts: list[ir.Value] = field(default_factory=list)


@dataclass(frozen=True)
class Closing:
    """A model that applies an open window of accumulated runs. Its inputs are state and the learning rate."""

    model: ir.Model
    # The state that each output is the next value of.
    updated: list[str]


@dataclass
class Job:
    source: Source
    options: Options
    selection: Selection = field(default_factory=Selection)
    manifest: Manifest = field(default_factory=Manifest)
    # Readable names for weights that the exporter left with names like `onnx::MatMul_705`.
    aliases: dict[str, str] = field(default_factory=dict)
    sharing: Sharing = field(default_factory=Sharing)
    accidents: Accidents = field(default_factory=Accidents)
    # All that `--loss` added to the top graph, its inputs included.
    loss_tensors: set[ir.Value] = field(default_factory=set)
    loss_terms: list[LossTerm] = field(default_factory=list)
    # Each loss's right predictions and counted labels. The clean-up drops them unless they are made outputs.
    accuracy: list[tuple[ir.Value, ir.Value]] = field(default_factory=list)
    # For replicas: the size of the batch, as a float32 scalar.
    examples: ir.Value | None = None
    # The weights that `--new-head` and `--lora` made.
    head: list[ir.Value] = field(default_factory=list)
    adapters: list[ir.Value] = field(default_factory=list)
    grown: Backward | None = None
    plan: UpdatePlan = field(default_factory=UpdatePlan)
    closing: Closing | None = None
    # Each input that carries over between steps, with its next value.
    state: dict[ir.Value, ir.Value] = field(default_factory=dict)
    # Those of them that are running statistics.
    statistics: list[ir.Value] = field(default_factory=list)
    # Tensors of the top graph that the manifest names, and that must therefore outlive the clean-up.
    pinned: list[ir.Value] = field(default_factory=list)
    backward_model: ir.Model | None = None
    update_model: ir.Model | None = None
    # With `weights="inputs"`, the values that the optional inputs would have had.
    defaults: dict[str, ir.TensorProtocol] = field(default_factory=dict)

    @property
    def model(self) -> ir.Model:
        return self.source.model

    @property
    def models(self) -> list[ir.Model]:
        return [model for model in (self.model, self.backward_model, self.update_model) if model is not None]

    @property
    def graphs(self) -> list[ir.Graph]:
        """Of all its models, each once: the halves of a split share their functions."""
        return list(dict.fromkeys(graph for model in self.models for graph in all_graphs(model)))

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for graph in self.graphs for node in graph]

    @property
    def data_inputs(self) -> list[ir.Value]:
        """The inputs that replicas may be fed differently."""
        shared = {*self.selection.wrt, *self.state}
        return [
            x for x in self.model.graph.inputs if x not in shared and x.name != self.manifest.learning_rate
        ]

    @property
    def named_tensors(self) -> set[ir.Value]:
        """Those that the check finds by name."""
        return {*self.selection.wrt, *self.selection.of, *self.selection.stopped, *self.pinned}

    @property
    def warnings(self) -> list[str]:
        return [f"{text}{_listed(list(names))}." for text, names in self.context.warnings.items()]

    @cached_property
    def context(self) -> Context:
        """Made on first use, so that it knows the names that normalising added."""
        return Context(self.model, self.options)


def _listed(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return f" ({', '.join(map(repr, names[:most]))}{more})" if names else ""
