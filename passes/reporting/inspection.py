"""What there is to say about a model and its compilation, as plain data."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.graph.graphs import all_nodes, describe
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes import stages
from onnx_autodiff.passes.base.compiled import Tensor, TyingCandidates
from onnx_autodiff.passes.base.results import Program, Selection, Sharing
from onnx_autodiff.passes.pipeline import describe_choice
from onnx_autodiff.passes.reporting.call_tree import Branch, Saved, add_savings, call_tree
from onnx_autodiff.passes.runner import Runner
from onnx_autodiff.passes.targets.target import target_for
from onnx_autodiff.passes.weights.aliases import find_aliases
from onnx_autodiff.passes.weights.names import NoMatch
from onnx_autodiff.passes.weights.trainable import classify_weights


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
    # The name is that of the key in `inspect --json`.
    accidents: TyingCandidates = field(default_factory=TyingCandidates)
    # Empty if the model compiles.
    obstacles: list[Obstacle] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    graphs: list[Branch] = field(default_factory=list)
    # What the forward pass holds for the backward one.
    activations: Saved | None = None


def inspect_model(source: Source, options: Options, sizes: Mapping[str, int] | None = None) -> Inspection:
    """Compile as far as possible, and record what a compile would stop at. `sizes` fixes dynamic axes."""
    model = source.model
    _fix_sizes(model.graph, sizes or {})
    run, untouched = Runner(source), replace(source, model=model.clone())
    found = Inspection(
        opsets={domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        nodes=sum(1 for _ in all_nodes(model)),
        inputs=[Tensor.of(value, {}) for value in model.graph.inputs if not value.is_initializer()],
        outputs=[Tensor.of(value, {}) for value in model.graph.outputs],
    )
    with _noting_obstacles(found):
        run(stages.check_modifying_ops, model, options)
    with _noting_obstacles(found):
        adapted = run(stages.adapt, model, options)
        found.sharing = adapted.sharing
        program = run(stages.normalise, model, options, adapted, target_for(options).quirks)
        with _noting_obstacles(found):
            _follow(run, program, found)
        found.warnings = program.context.warnings
    if not found.obstacles:
        add_savings(found.graphs, untouched, options)
        found.activations = found.graphs[0].saved[options.stitch]
    found.weights = found.weights or _weights(
        model, options, Selection([], [], [], aliases=find_aliases(model))
    )
    return found


@contextlib.contextmanager
def _noting_obstacles(found: Inspection) -> Iterator[None]:
    try:
        yield
    except NoMatch:
        raise
    except AutodiffError as error:
        found.obstacles.append(Obstacle(str(error)))


def _follow(run: Runner, program: Program, found: Inspection) -> None:
    """Run the stages up to stitching, and note what each shows."""
    context = program.context
    found.graphs = call_tree(context)
    objective = run(stages.choose_objective, program)
    selection, choice = objective.selection, describe_choice(program, objective)
    found.weights = _weights(context.model, context.options, selection)
    found.wrt, found.accidents = list(choice.wrt), choice.tying_candidates
    found.of = [Tensor.of(value, selection.aliases) for value in selection.of]
    blocked = run(stages.lower, program, objective).blocked
    found.obstacles += [Obstacle(reason, list(map(describe, nodes))) for reason, nodes in blocked.items()]
    found.graphs = call_tree(context)
    if not found.obstacles:
        run(stages.stitch, program, objective, run(stages.grow_and_sum, program, objective))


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


def _weights(model: ir.Model, options: Options, selection: Selection) -> list[Weight]:
    aliases, required = selection.aliases, set(selection.wrt)
    weights = []
    for value, objection in classify_weights(model).items():
        tensor = Tensor.of(value, aliases)
        if value in required:
            reason = "in --wrt" if options.wrt else f"a weight of {_reader(value)}"
        else:
            reason = selection.left_out.get(tensor.name) or objection or "the model does not compile"
        doubt = selection.doubtful.get(tensor.name)
        weights.append(Weight(**vars(tensor), trained=value in required, reason=reason, doubt=doubt))
    return weights


def _reader(value: ir.Value) -> str:
    return " and ".join(dict.fromkeys(node.op_type for node in value.consumers())) or "the outputs"
