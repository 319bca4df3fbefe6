"""For long texts, recomputes what costs hardly more than reading it back: attention and activations."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.graph.op_sets import ELEMENTWISE, VIEWS
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import Selection

# Below this, little is saved anyway.
_FEWEST_TOKENS = 64
_MOST_PASSES = 4


def recompute_cheap_values(context: Context, selection: Selection, saved: Sequence[ir.Value]) -> None:
    feeding = context.options.feeding
    if feeding is None or feeding.longest < _FEWEST_TOKENS or context.options.memory_budget is not None:
        return
    active = selection.active(context)
    for node in (*_attention_weights(context.model.graph, active), *_activations(saved, active)):
        if not node.outputs[0].is_graph_output():
            context.overrides.setdefault(str(node.outputs[0].name), False)


def _activations(saved: Sequence[ir.Value], active: Collection[ir.Value]) -> Iterator[ir.Node]:
    """Yield the nodes that lead from some saved values to another in a few passes, as an RMS norm does."""
    kept = set(saved)
    for value in filter(active.__contains__, saved):
        chain: list[ir.Node | None] = [value.producer()]
        for node in chain:
            passes = sum(x is None or facts_of(x.outputs[0]).shape == facts_of(value).shape for x in chain)
            if node is None or not is_op(node, *ELEMENTWISE, "ReduceMean") or passes > _MOST_PASSES:
                break
            sources = dict.fromkeys(x.producer() for x in operands(node) if x in active and x not in kept)
            chain += [x for x in sources if x not in chain]
        else:
            kept.remove(value)
            yield from filter(None, chain)


def _attention_weights(graph: ir.Graph, active: Collection[ir.Value]) -> Iterator[ir.Node]:
    """Yield the nodes from the product of queries and keys to that with the values."""
    for softmax in graph:
        if not is_op(softmax, "Softmax") or (facts_of(softmax.outputs[0]).rank or 0) < 3:
            continue
        views = [x for x in softmax.successors() if is_op(x, *VIEWS)]
        if not (
            products := [x for node in (softmax, *views) for x in node.successors() if is_op(x, "MatMul")]
        ):
            continue
        chain = [*views, softmax]
        while is_op(chain[-1], "Softmax", *ELEMENTWISE, *VIEWS):
            sources = [x.producer() for x in operands(chain[-1]) if x in active]
            if len(sources) != 1 or sources[0] is None:
                break
            chain.append(sources[0])
        if is_op(chain[-1], "MatMul"):
            yield from chain
            # onnxruntime merges these with the rules' own, and would then keep each operand in two layouts.
            sources = [x.producer() for node in (chain[-1], *products) for x in operands(node) if x in active]
            yield from (x for x in sources if x is not None and is_op(x, "Transpose"))
