"""Chooses the tensor that a built-in loss judges, and sees whether it suits that loss."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import defined
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import Program
from onnx_autodiff.passes.head.added_head import LOGITS
from onnx_autodiff.passes.head.outputs import EMBEDDINGS, holds_hidden_units
from onnx_autodiff.passes.objective.class_labels import unzipped
from onnx_autodiff.passes.objective.selection import float_outputs
from onnx_autodiff.passes.weights.names import Matcher


def judged_tensor(program: Program, aliases: Mapping[str, str], loss: str, pattern: str | None) -> ir.Value:
    """Return the tensor that `of=` or `--of` names, or else the one output that can be meant."""
    graph = program.context.model.graph
    patterns, outputs = program.context.options.of if pattern is None else [pattern], float_outputs(graph)
    if patterns:
        found = Matcher(defined(graph), aliases).match_all("of", patterns, outputs)
    else:
        usual = [*([LOGITS] if program.adapted.head else []), *(EMBEDDINGS if loss == "contrastive" else [])]
        found = [x for name in usual for x in outputs if x.name == name][:1] or outputs
    found = list(map(unzipped, found))
    if len(found) != 1:
        listed = ", ".join(f"'{value.name}'" for value in found[:5])
        problem = f"it could be about any of {listed}" if found else "the model has no float output"
        raise AutodiffError(f"{problem}. Name one tensor with of=NAME.")
    facts = facts_of(found[0])
    if facts.containers or facts.dtype is None or not facts.dtype.is_floating_point():
        raise AutodiffError(f"'{found[0].name}' is {facts}. Name a float tensor with of=NAME.")
    return found[0]


def warn_of_hidden_units(program: Program, loss: str, tensor: ir.Value) -> None:
    """For a loss over classes."""
    context, head = program.context, program.adapted.head
    if not holds_hidden_units(tensor, context.model.functions):
        return
    if not head or tensor not in context.activity.varied(context.model.graph, head):
        advice = "Judge the result of --new-head" if head else "--new-head N adds a head for N classes"
        context.warn(f"'{tensor.name}' holds hidden units, and {loss} takes each for a class. {advice}")


def embedding_pool(context: Context, tensor: ir.Value, pool: str | None) -> str | None:
    """Return how to pool `tensor` into one embedding for each example, or None if it is pooled already."""
    if facts_of(tensor).rank == 3:
        return pool or "mean"
    if pool:
        context.warn(f"pool={pool} has no effect, because '{tensor.name}' has no tokens. Add of=NAME")
    return None
