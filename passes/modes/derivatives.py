"""The inputs, outputs and manifest of each `--mode`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.effects import STOPPED
from onnx_autodiff.compiler.autodiff.activity import gradient_facts
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.graph.graphs import all_nodes
from onnx_autodiff.compiler.shapes.axes import ANY_RANK
from onnx_autodiff.compiler.shapes.facts import declare, declared
from onnx_autodiff.compiler.shapes.sizes import unknown
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.base.inlining import can_inline, inline_call
from onnx_autodiff.passes.base.results import Selection, TrainingModel
from onnx_autodiff.passes.differentiate.lower import decompose_path, require_rules
from onnx_autodiff.passes.differentiate.stitching import declare_derivative
from onnx_autodiff.passes.modes.jacobians import Blocks, jacobians, require_small
from onnx_autodiff.passes.modes.tangents import push_forward
from onnx_autodiff.training.losses.targets import require_shape


def prepare_mode(context: Context, selection: Selection) -> None:
    """Refuse too large a result before any work is done, and open the calls up for tangents and hoisting."""
    options = context.options
    if options.mode in ("jacobian", "hessian"):
        rows = selection.wrt if options.is_second_order else selection.of
        require_small(options.mode.capitalize(), rows, selection.wrt)
    # A backward graph must read these themselves, or a second derivative would pass round them.
    for value in selection.stopped if options.is_second_order else ():
        value.meta[STOPPED] = context.overrides[value.name or ""] = True
    while calls := [node for node in all_nodes(context.model) if _is_open_call(context, node)]:
        for call in calls:
            inline_call(context, call, "carry a tangent")
        annotate(context, selection)


def _is_open_call(context: Context, node: ir.Node) -> bool:
    return node.op_identifier() in context.model.functions and can_inline(context, node)


def add_derivatives(training: TrainingModel, selection: Selection) -> TrainingModel:
    """Differentiate the outputs or, for a second-order mode, the gradients that the model already has."""
    context, manifest, mode = training.context, training.manifest, training.options.mode
    labels = {y: y.name or "" for y in selection.of}
    if training.options.is_second_order:
        outputs = {y.name: y for y in training.model.graph.outputs}
        labels = {outputs[manifest.gradients[x.name or ""]]: x.name or "" for x in selection.wrt}
        selection = replace(selection, of=list(labels))
        context.grown.clear()
        annotate(context)
        require_rules(decompose_path(context, selection))
    if mode in ("jacobian", "hessian"):
        blocks, estimated = jacobians(context, selection)
        names = _expose_blocks(context, blocks, labels, mode)
        manifest = replace(manifest, **{f"{mode}s": names})  # type: ignore[arg-type]
    else:
        taken, given = _tangent_inputs(context, selection.wrt)
        found, estimated = push_forward(context, selection, given)
        returned = _expose_tangents(context, found, labels, "hvp" if mode == "hvp" else "tangent")
        manifest = replace(manifest, tangents=taken)
        manifest = (
            replace(manifest, hvps=returned) if mode == "hvp" else replace(manifest, output_tangents=returned)
        )
    names_of_estimates = _in_order(selection.wrt, estimated, manifest.estimated)
    return replace(training, manifest=replace(manifest, mode=mode, estimated=names_of_estimates))


def _in_order(wrt: Sequence[ir.Value], values: Collection[ir.Value], names: Collection[str]) -> list[str]:
    return [x.name or "" for x in wrt if x in values or x.name in names]


def _tangent_inputs(context: Context, wrt: Sequence[ir.Value]) -> tuple[dict[str, str], dict[ir.Value, Expr]]:
    graph, names, tangents = context.model.graph, {}, {}
    for x in wrt:
        op, facts = Builder(context, graph, f"{x.name}/tangent"), gradient_facts(x)
        port = op.placeholder(f"{x.name}_tangent", facts)
        graph.inputs.append(declare_derivative(port.value, x))
        if facts.rank_varies:
            port.value.metadata_props[ANY_RANK] = "true"
        names[x.name or ""], tangents[x] = port.value.name or "", port
        if facts.shape is not None and facts.static_shape is None and not facts.containers:
            # With sizes of its own, or the builder would take their equality for granted.
            fed = op.known_as(port, declared(port.value, unknown))
            tangents[x] = op.known_as(require_shape(fed, op.wrap(x).shape), facts)
    return names, tangents


def _expose_tangents(
    context: Context, tangents: Mapping[ir.Value, Expr], labels: Mapping[ir.Value, str], suffix: str
) -> dict[str, str]:
    ports = {labels[y]: declare_derivative(_copy(context, t), y) for y, t in tangents.items()}
    return {label: _expose(context, port, f"{label}_{suffix}") for label, port in ports.items()}


def _expose_blocks(
    context: Context, blocks: Blocks, labels: Mapping[ir.Value, str], mode: str
) -> dict[str, dict[str, str]]:
    names: dict[str, dict[str, str]] = defaultdict(dict)
    columns = dict.fromkeys(x for _, x in blocks)
    for y, label in labels.items():
        for x in columns:
            block = declare(_copy(context, blocks[y, x]), blocks[y, x].facts)
            names[label][x.name or ""] = _expose(context, block, f"{label}_{mode}_{x.name}")
    return dict(names)


def _copy(context: Context, x: Expr) -> ir.Value:
    return Builder(context, context.model.graph, prefix="output").copy(x).value


def _expose(context: Context, value: ir.Value, name: str) -> str:
    value.name = fresh = context.names.fresh(name)
    context.model.graph.outputs.append(value)
    return fresh
