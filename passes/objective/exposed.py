"""`--expose`: inner tensors become outputs, once the defaults have been chosen from the model's own."""

from __future__ import annotations

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import defined
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.passes.base.results import Loss, Selection
from onnx_autodiff.passes.weights.names import Matcher


def expose_tensors(context: Context, selection: Selection, loss: Loss) -> None:
    graph = context.model.graph
    if not context.options.expose:
        return
    inner = (x for x in defined(graph) if x.producer() is not None and not context.is_generated(x))
    found = Matcher(inner, selection.aliases).match_all("--expose", context.options.expose)
    added = [x for x in dict.fromkeys(found) if not x.is_graph_output()]
    for value in added:
        facts = facts_of(value)
        if facts.dtype is None or (facts.shape is None and not facts.containers):
            raise AutodiffError(
                f"--expose '{value.name}' is {facts}, and an output needs a type and a rank. "
                "Declare them in the model's value_info."
            )
        declare(value, facts)
    graph.outputs[:] = sorted([*graph.outputs, *added], key=lambda x: x in loss.tensors)
