"""Applies the rewrites that skip tokens. They leave the loss as the model's only output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.extract import snapshot
from onnx_autodiff.compiler.graph.graphs import needed_nodes, prune
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import Loss, Objective
from onnx_autodiff.passes.specialise.counted_tokens import find_tails, shorten
from onnx_autodiff.passes.specialise.shared_prefix import find_body, share_prefix
from onnx_autodiff.passes.specialise.unpadded import find_padded, skip_padding


def skip_tokens(context: Context, objective: Objective, pinned: Sequence[ir.Value]) -> ir.Model | None:
    """Return the forward model as it was, if it has changed. `pinned` holds the loss and all else to keep."""
    graph, selection = context.model.graph, objective.selection
    live = needed_nodes(graph, pinned)
    # A flag that names an inner tensor expects all of it.
    if selection.stopped or context.overrides:
        return None
    # Where it is still to be seen from their values whether they are logits, they must all be there.
    is_open = any(entry.get("assumed_logits") for entry in objective.loss.expectations.values())
    if is_open and any(facts_of(x).rank not in (0, 1, 2) for x in objective.loss.predictions):
        return None
    tails = find_tails(live, objective.loss.sums)
    if not (tails or find_padded(context, live)):
        return None
    reference = snapshot(context.model, "reference", list(graph.outputs))
    varied = context.activity.varied(graph, selection.wrt)
    body = find_body(live, tails[0].inputs) if len(tails) == 1 else None
    for tail in tails:
        shorten(context, tail, varied)
    graph.outputs[:] = selection.of
    prune(graph, pinned)
    if body is not None:
        share_prefix(context, body)
    elif padded := find_padded(context, list(graph)):
        skip_padding(context, padded)
    prune(graph, pinned)
    return reference


def without_skipped(loss: Loss) -> Loss:
    """Return the loss without the predictions that are no longer computed for all tokens."""
    kept = [x for x in loss.predictions if (node := x.producer()) is None or node.graph is not None]
    skipped = {x.name for x in loss.predictions if x not in kept}
    entries = {
        name: x | {"is_partial": True} if x["of"] in skipped else x for name, x in loss.expectations.items()
    }
    return replace(loss, predictions=kept, expectations=entries)
