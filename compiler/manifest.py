"""The JSON in a training model's metadata that says which tensor is which."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from onnx_autodiff.compiler.errors import AutodiffError

KEY = "autodiff"
FORMAT = 1
_ALWAYS = ("seeds", "gradients", "targets", "state", "mode")


@dataclass(frozen=True)
class Manifest:
    # Each of these maps a tensor of the source model to the input or output that serves it.
    seeds: dict[str, str] = field(default_factory=dict)
    gradients: dict[str, str] = field(default_factory=dict)
    targets: dict[str, str] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    mode: str = "reverse"
    # What the other modes take and give: by tensor, or by the two tensors of a matrix, its rows' first.
    tangents: dict[str, str] = field(default_factory=dict)
    output_tangents: dict[str, str] = field(default_factory=dict)
    hvps: dict[str, str] = field(default_factory=dict)
    jacobians: dict[str, dict[str, str]] = field(default_factory=dict)
    hessians: dict[str, dict[str, str]] = field(default_factory=dict)
    per_example: bool = False
    # With that: the axis along which each input and output holds the examples, unless they share it.
    example_axes: dict[str, int] = field(default_factory=dict)
    # The scalar output that is differentiated in place of seeds, and the input that overrides `lr`.
    loss: str = ""
    learning_rate: str = ""
    # What each built-in loss expects of its target, by the target input's name.
    losses: dict[str, dict[str, Any]] = field(default_factory=dict)
    # With an optimizer: the inner tensor that holds each weight's gradient, for the check.
    applied: dict[str, str] = field(default_factory=dict)
    # Each of those that is never built whole, with the tensors that hold its rows' indices and its rows.
    sparse: dict[str, list[str]] = field(default_factory=dict)
    # What the update computes, and the role of each input that it added.
    update: dict[str, Any] = field(default_factory=dict)
    # With an optimizer: the flags that shaped the weights, such as `lora`, for `export` to repeat.
    shaping: dict[str, Any] = field(default_factory=dict)
    # The state whose input and output may be bound to one buffer.
    in_place: list[str] = field(default_factory=list)
    # Where the gradients depart from the true derivative on purpose; the check needs to know.
    stopped: list[str] = field(default_factory=list)
    estimated: list[str] = field(default_factory=list)
    ties: str = "split"
    # Whether `--precision float16` rounds what the source computes in float32.
    mixed_precision: bool = False
    # After a split: {"inputs" | "outputs": {name: {"value" | "shape" | "gradient": forward tensor}}}.
    backward: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)
    # After --update: each tensor to average over the replicas, with the scalar that weighs it. None adds up.
    reduce: dict[str, str | None] = field(default_factory=dict)
    # The update model's other inputs from the gradient model, which are equal on all replicas.
    equal: list[str] = field(default_factory=list)
    # With several losses: each count, with the optional input for its sum over the replicas.
    totals: dict[str, str] = field(default_factory=dict)

    @property
    def derivatives(self) -> list[str]:
        """The names of the outputs that hold derivatives."""
        rows = [*self.jacobians.values(), *self.hessians.values()]
        return [port for x in (self.gradients, self.output_tangents, self.hvps, *rows) for port in x.values()]

    def to_json(self) -> str:
        blank = asdict(Manifest())
        entries = {key: value for key, value in asdict(self).items() if key in _ALWAYS or value != blank[key]}
        return json.dumps({"format": FORMAT} | entries)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Manifest:
        if KEY not in metadata:
            raise AutodiffError(
                "This model has no manifest, so it is not a training model. "
                "Compile it first: autodiff MODEL -o OUT."
            )
        try:
            entries = json.loads(metadata[KEY])
            version = entries["format"]
        except (ValueError, TypeError, KeyError) as error:
            raise AutodiffError(f"The manifest is damaged ({error}). Compile the model again.") from error
        if version != FORMAT:
            raise AutodiffError(
                f"The manifest has format {version}, and this release reads {FORMAT}. Upgrade onnx-autodiff."
            )
        known: dict[str, Any] = {f.name: entries[f.name] for f in fields(cls) if f.name in entries}
        blank = cls()
        for key, value in known.items():
            if not isinstance(value, type(getattr(blank, key))):
                raise AutodiffError(f"The manifest's {key!r} is damaged. Compile the model again.")
        return cls(**known)
