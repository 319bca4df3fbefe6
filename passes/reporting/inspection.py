"""What there is to say about a model and its compilation, as plain data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graphs import describe
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.annotate import annotate
from onnx_autodiff.passes.choosing.aliases import find_aliases
from onnx_autodiff.passes.choosing.matching import NoMatch
from onnx_autodiff.passes.choosing.selection import select
from onnx_autodiff.passes.choosing.weights import classify_weights
from onnx_autodiff.passes.job import Accidents, Job, Sharing
from onnx_autodiff.passes.lower import lower, lower_what_can_be
from onnx_autodiff.passes.modifying import refuse_modifying_nodes
from onnx_autodiff.passes.pipeline import PASSES
from onnx_autodiff.passes.reporting.call_tree import Branch, Saved, add_savings, call_tree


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
class Weight(Tensor):
    trained: bool
    reason: str
    # Why it may be wrong to train it.
    doubt: str | None = None


@dataclass(frozen=True)
class Obstacle:
    reason: str
    nodes: list[str] = field(default_factory=list)


@dataclass
class Inspection:
    opsets: dict[str, int]
    nodes: int
    inputs: list[Tensor]
    outputs: list[Tensor]
    weights: list[Weight] = field(default_factory=list)
    wrt: list[Tensor] = field(default_factory=list)
    of: list[Tensor] = field(default_factory=list)
    sharing: Sharing = field(default_factory=Sharing)
    accidents: Accidents = field(default_factory=Accidents)
    # Empty if the model compiles.
    obstacles: list[Obstacle] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    graphs: list[Branch] = field(default_factory=list)
    # What the forward pass holds for the backward one.
    activations: Saved | None = None


def inspect_model(job: Job, sizes: Mapping[str, int] | None = None) -> Inspection:
    """Compile as far as possible, and record what a compile would stop at. `sizes` fixes dynamic axes."""
    _fix_sizes(job.model.graph, sizes or {})
    graph, untouched = job.model.graph, replace(job.source, model=job.model.clone())
    found = Inspection(
        opsets={domain or "ai.onnx": version for domain, version in job.model.opset_imports.items()},
        nodes=count_nodes(job),
        inputs=[Tensor.of(value, {}) for value in graph.inputs if not value.is_initializer()],
        outputs=[Tensor.of(value, {}) for value in graph.outputs],
    )
    for run in PASSES.values():
        try:
            if run is lower:
                for reason, nodes in lower_what_can_be(job, job.selection).items():
                    found.obstacles.append(Obstacle(reason, list(map(describe, nodes))))
            else:
                run(job)
        except NoMatch:
            raise
        except AutodiffError as error:
            found.obstacles.append(Obstacle(str(error)))
            if run is not refuse_modifying_nodes:
                break
        if run is select:
            _record_selection(job, found)
        if run in (annotate, lower):
            found.graphs = call_tree(job)
        if run is lower and found.obstacles:
            break
    if not found.obstacles:
        add_savings(found.graphs, untouched, job.options)
        found.activations = found.graphs[0].saved[job.options.stitch]
    found.weights = found.weights or _weights(job)
    found.sharing, found.accidents, found.warnings = job.sharing, job.accidents, job.warnings
    return found


def _fix_sizes(graph: ir.Graph, sizes: Mapping[str, int]) -> None:
    shaped = [(value, value.shape) for value in graph.inputs if value.shape is not None]
    known = dict.fromkeys(
        str(dim.value) for _, shape in shaped for dim in shape if not isinstance(dim, int) and dim.value
    )
    if unknown := [name for name in sizes if name not in known]:
        raise AutodiffError(
            f"No input has the size '{unknown[0]}'. The named sizes are: {', '.join(known) or 'none'}."
        )
    for value, shape in shaped:
        value.shape = ir.Shape(
            [dim if isinstance(dim, int) else sizes.get(dim.value or "", dim) for dim in shape]
        )


def _record_selection(job: Job, found: Inspection) -> None:
    found.weights = _weights(job)
    found.wrt = [Tensor.of(value, job.aliases) for value in job.selection.wrt]
    found.of = [Tensor.of(value, job.aliases) for value in job.selection.of]


def _weights(job: Job) -> list[Weight]:
    aliases, required = job.aliases or find_aliases(job.model), set(job.selection.wrt)
    weights = []
    for value, objection in classify_weights(job.model).items():
        tensor = Tensor.of(value, aliases)
        if value in required:
            reason = "in --wrt" if job.options.wrt else f"a weight of {_reader(value)}"
        else:
            reason = job.selection.left_out.get(tensor.name) or objection or "the model does not compile"
        doubt = job.selection.doubtful.get(tensor.name)
        weights.append(Weight(**vars(tensor), trained=value in required, reason=reason, doubt=doubt))
    return weights


def _reader(value: ir.Value) -> str:
    return " and ".join(dict.fromkeys(node.op_type for node in value.consumers())) or "the outputs"


def required_inputs(job: Job) -> list[Tensor]:
    """What the user must supply to the compiled models, apart from what comes out of them."""
    provided = {value.name for value in job.model.graph.outputs if value.producer()} | set(job.defaults)
    ports = (value for model in job.models for value in model.graph.inputs if not value.is_initializer())
    return list({x.name: Tensor.of(x, job.aliases) for x in ports if x.name not in provided}.values())


def count_nodes(job: Job) -> int:
    """In every graph and function, and in a backward graph that is not yet stitched."""
    return len(set(job.nodes).union(job.grown.graph.all_nodes() if job.grown else ()))


def _type_name(kind: ir.TypeProtocol | None) -> str:
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        container = "sequence" if isinstance(kind, ir.SequenceType) else "optional"
        return f"{container} of {_type_name(kind.elem_type)}"
    return "unknown" if kind is None or kind.dtype is None else kind.dtype.name.lower()
