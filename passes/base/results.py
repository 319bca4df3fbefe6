"""What the stages return. They edit one model in place, and hand on all else that they learn in these."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.reverse import Backward
from onnx_autodiff.compiler.graph.graphs import all_graphs
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.training.losses.prediction import LabelledSum


@dataclass(frozen=True)
class Origin:
    """The weight whose values another one has."""

    original: str
    transposed: bool = False


@dataclass(frozen=True)
class Sharing:
    """What `--tie` and `--untie` did."""

    # Each copy that is now computed from its original.
    tied: dict[str, Origin] = field(default_factory=dict)
    # Each new weight, and the one that it was split from.
    untied: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Adapted:
    """What was changed about the model's weights."""

    sharing: Sharing
    # The weights that `--new-head` and `--lora` made.
    head: Sequence[ir.Value]
    adapters: Sequence[ir.Value]


@dataclass(frozen=True)
class Program:
    """The forward model in normal form, with the facts of every value."""

    context: Context
    adapted: Adapted
    # Each running statistic that carries over between steps, with its next value.
    statistics: Mapping[ir.Value, ir.Value]
    # The files of `--gradient`.
    files: Sequence[Path]
    # What `--quantized train` added: float copies of integer weights, and gains on the activations' scales.
    masters: Sequence[ir.Value] = ()


@dataclass(frozen=True)
class Selection:
    """Tensors of the top graph: those whose gradients are required, provided and stopped."""

    wrt: Sequence[ir.Value]
    of: Sequence[ir.Value]
    stopped: Sequence[ir.Value]
    # Why each weight or matched tensor that gets no gradient gets none.
    left_out: Mapping[str, str] = field(default_factory=dict)
    # Why each weight that is trained by default may be no learned one.
    doubtful: Mapping[str, str] = field(default_factory=dict)
    # Readable names for weights that the exporter left with names like `onnx::MatMul_705`.
    aliases: Mapping[str, str] = field(default_factory=dict)

    @property
    def tensors(self) -> list[ir.Value]:
        return [*self.wrt, *self.of, *self.stopped]

    def active(self, context: Context) -> set[ir.Value]:
        """Return the values that depend on a required tensor and reach a seed."""
        return context.activity.active(context.model.graph, self.wrt, self.of, set(self.stopped))


@dataclass(frozen=True)
class LossTerm:
    """One scalar of the loss. Of one that is not built in, neither of the other two is known."""

    value: ir.Value
    # What a mean divides by.
    count: ir.Value | None = None
    is_sum: bool = False


@dataclass(frozen=True)
class Loss:
    """What `--loss` added to the top graph. Without that flag, it is empty."""

    name: str = ""
    terms: Sequence[LossTerm] = ()
    # All its values, its inputs included.
    tensors: Collection[ir.Value] = ()
    # The model's tensors that the built-in losses judge.
    predictions: Sequence[ir.Value] = ()
    # Each loss's right predictions and counted labels. The clean-up drops them unless they are made outputs.
    accuracy: Sequence[tuple[ir.Value, ir.Value]] = ()
    # The manifest's `targets` and `losses`.
    targets: dict[str, str] = field(default_factory=dict)
    expectations: dict[str, dict[str, Any]] = field(default_factory=dict)
    files: Sequence[Path] = ()
    # What each built-in loss judged in the end, and dropped likewise: log-probabilities, values or cosines.
    scores: Sequence[ir.Value] = ()
    sums: Sequence[LabelledSum] = ()


@dataclass(frozen=True)
class LossWeights:
    """How much one replica's loss counts. All are float32 scalars."""

    examples: ir.Value
    # None where the replicas' losses add up.
    weight: ir.Value | None
    # With several losses: each count, with the optional input for its sum over the replicas.
    totals: Mapping[ir.Value, ir.Value]


@dataclass(frozen=True)
class CutTable:
    """An embedding table of which the model has the rows `ids`, and then one that keeps the others' decay."""

    name: str
    whole: ir.TensorProtocol
    ids: Array


@dataclass(frozen=True)
class FrozenPrefix:
    """Its model's outputs are inputs of the training model, beside the `passed` ones of the data."""

    model: ir.Model
    passed: Sequence[str]
    # The inputs that the data was matched to before the split.
    ports: Sequence[ir.Value]


@dataclass(frozen=True)
class Shortcuts:
    """What was left out of a job's model, because its loss and its data do not need it."""

    # The forward model with its loss, from before any token was skipped.
    reference: ir.Model | None = None
    prefix: FrozenPrefix | None = None
    tables: Sequence[CutTable] = ()


@dataclass(frozen=True)
class Examples:
    """What `--per-example` knows of the batch, of which the model now takes one example."""

    # The axis of examples in each input, output and selected tensor that has one.
    axes: Mapping[str, int]
    # The shapes of the inputs and outputs, as they were declared for a whole batch.
    declared: Mapping[ir.Value, ir.Shape | None]
    # The forward model for a batch and for one example, to see whether examples affect each other.
    whole: ir.Model
    single: ir.Model
    # Those of their outputs that are differentiated and have no such axis, like a model's own loss.
    summed: Sequence[str]
    # The outputs that are only there because `summed` are reduced from them.
    terms: Sequence[str]
    # The batch size that the source declares, if that is a number.
    fixed: int | None
    # Whether the source gives some output another rank for a batch of one.
    ranks_vary: bool


@dataclass(frozen=True)
class Objective:
    """What is differentiated, and for what."""

    selection: Selection
    loss: Loss
    # The name of the scalar output that takes the place of seeds, if there is one.
    scalar: str
    # The weights that `decay=matrices` spares.
    undecayed: Sequence[ir.Value]
    loss_weights: LossWeights | None
    shortcuts: Shortcuts = field(default_factory=Shortcuts)
    examples: Examples | None = None

    @property
    def terms(self) -> Sequence[LossTerm]:
        return self.loss.terms or [LossTerm(self.selection.of[0])]

    @property
    def counts(self) -> list[ir.Value]:
        """What weighs this replica's loss."""
        weights = self.loss_weights
        return (
            [] if weights is None else list(filter(None, [*weights.totals, weights.weight, weights.examples]))
        )


@dataclass(frozen=True)
class Lowered:
    # The nodes on a gradient's path that still have no rule, by reason.
    blocked: Mapping[str, Sequence[ir.Node]]


@dataclass(frozen=True)
class LossPart:
    """Terms of the loss that accumulate together, because their counts are in a fixed proportion."""

    # None for those whose runs all weigh the same.
    count: ir.Value | None
    # None where the part is the whole loss.
    backward: Backward | None = None


@dataclass(frozen=True)
class Gradients:
    """The backward graph before it is stitched, and the names that its ports will have."""

    backward: Backward
    seed_names: dict[str, str]
    gradient_names: dict[str, str]
    parts: Sequence[LossPart]
    # For an optimizer: each weight that a run may not use, with the bool scalar that says whether it did.
    reached: Mapping[ir.Value, ir.Value]


@dataclass(frozen=True)
class Closing:
    """A model that applies an open window of accumulated runs. Its inputs are state and the learning rate."""

    model: ir.Model
    # The state that each output is the next value of.
    updated: list[str]


@dataclass(frozen=True)
class TrainingModel:
    """A model with its gradients, as it goes from stitching to emission."""

    context: Context
    manifest: Manifest
    # Tensors of the top graph that the manifest names, and that must therefore outlive every rewrite.
    kept: Sequence[ir.Value]
    # What `--backward` or `--update` split off.
    backward_model: ir.Model | None = None
    update_model: ir.Model | None = None
    closing: Closing | None = None

    @property
    def model(self) -> ir.Model:
        return self.context.model

    @property
    def options(self) -> Options:
        return self.context.options

    @property
    def models(self) -> list[ir.Model]:
        return [model for model in (self.model, self.backward_model, self.update_model) if model is not None]

    @property
    def graphs(self) -> list[ir.Graph]:
        """Of all its models, each once: they share their functions."""
        return list(dict.fromkeys(graph for model in self.models for graph in all_graphs(model)))

    @property
    def nodes(self) -> list[ir.Node]:
        return [node for graph in self.graphs for node in graph]


@dataclass(frozen=True)
class Emitted:
    """The finished models."""

    training: TrainingModel
    # With `weights="inputs"`, the values that the optional inputs would have had.
    defaults: Mapping[str, ir.TensorProtocol]
