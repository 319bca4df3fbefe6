"""The graphs of a model as a tree, with what is known about each and what each strategy would save."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import Source
from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.graph.ports import bodies
from onnx_autodiff.compiler.options import STRATEGIES, Options
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.differentiate.lower import require_rules
from onnx_autodiff.passes.normalise.modifying import Modifications
from onnx_autodiff.passes.runner import Runner
from onnx_autodiff.passes.stages import adapt, choose_objective, grow_and_sum, lower, normalise, stitch
from onnx_autodiff.passes.targets.target import target_for


@dataclass(frozen=True)
class Saved:
    """For one run of a graph: one call, one branch or one iteration."""

    tensors: int
    # Of the tensors whose shapes are known.
    bytes: int
    unknown: int


@dataclass
class Branch:
    name: str
    depth: int
    # The node that runs it. A function is listed under its first call alone.
    run_by: str | None
    # Each output that is merely another name for an input or a capture.
    aliases: dict[str, str]
    modifies: list[str]
    random: bool
    side_effect: bool
    # By strategy, or None where that strategy cannot compile the model. The top graph's is for a split.
    saved: dict[str, Saved | None] = field(default_factory=dict)


def call_tree(context: Context) -> list[Branch]:
    effects, changes = context.effects, Modifications(context.model, context.options)
    tree = []
    for graph, depth, node in _walk(context, context.model.graph, 0, None, set()):
        origins = {output: effects.origin(output) for output in graph.outputs}
        effect = effects.of_graph(graph)
        tree.append(
            Branch(
                name=graph.name or "",
                depth=depth,
                run_by=None if node is None else f"{node.op_type} '{node.name}'",
                aliases={
                    output.name or "": origin.name or ""
                    for output, origin in origins.items()
                    if origin.is_graph_input() or origin.graph is not graph
                },
                modifies=[x.value.name or "" for x in changes.of_graph(graph) if x.value is not None],
                random=effect.random,
                side_effect=effect.side_effect,
            )
        )
    return tree


def add_savings(tree: list[Branch], source: Source, options: Options) -> None:
    """Compile a copy of `source`, which no pass has touched, under each strategy."""
    for strategy in STRATEGIES:
        copy = replace(source, model=source.model.clone(), files=[])
        try:
            found: list[Saved | None] = [*_savings(copy, replace(options, stitch=strategy, split=True))]
        except AutodiffError:
            found = [None] * len(tree)
        for branch, saved in zip(tree, found, strict=True):
            branch.saved[strategy] = saved


def _savings(source: Source, options: Options) -> list[Saved]:
    run, model = Runner(source), source.model
    program = run(normalise, model, options, run(adapt, model, options), target_for(options).quirks)
    objective, context = run(choose_objective, program), program.context
    require_rules(run(lower, program, objective).blocked)
    before = {graph: set(graph.outputs) for graph, _, _ in _walk(context, model.graph, 0, None, set())}
    run(stitch, program, objective, run(grow_and_sum, program, objective))
    found = []
    for graph, outputs in before.items():
        gained = [context.effects.origin(value) for value in graph.outputs if value not in outputs]
        sizes = [facts_of(value).nbytes for value in gained if not _is_placeholder(value)]
        found.append(Saved(len(sizes), sum(size or 0 for size in sizes), sizes.count(None)))
    return found


def _is_placeholder(value: ir.Value) -> bool:
    return is_op(value.producer(), "Constant", "ConstantOfShape", "SequenceEmpty")


def _walk(
    context: Context, graph: ir.Graph, depth: int, run_by: ir.Node | None, seen: set[ir.Graph]
) -> Iterator[tuple[ir.Graph, int, ir.Node | None]]:
    if graph not in seen:
        seen.add(graph)
        yield graph, depth, run_by
        for node in graph:
            for body in bodies(node, context.model.functions):
                yield from _walk(context, body.graph, depth + 1, node, seen)
