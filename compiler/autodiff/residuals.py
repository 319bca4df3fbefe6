"""Stitching: whether each residual is saved or recomputed (rematerialisation).

A residual is a forward value that a backward graph reads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.remat_schedule import schedule_rematerialisation
from onnx_autodiff.compiler.autodiff.reverse import Backward
from onnx_autodiff.compiler.build.cloning import Cloner
from onnx_autodiff.compiler.build.expr import INT64, Builder, Expr
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import (
    OWN_PREFIX,
    describe,
    is_op,
    nested,
    prepend,
    redirect,
    subgraphs,
)
from onnx_autodiff.compiler.graph.ports import bodies
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of, record
from onnx_autodiff.compiler.shapes.sizes import unknown


class Residual(NamedTuple):
    is_output: bool
    can_be_saved: bool


# Whether each strategy keeps a value. Inputs are always at hand, and what is not kept is recomputed.
KEEPS: dict[str, Callable[[Residual], bool]] = {
    "recompute-minimal": lambda residual: residual.is_output and residual.can_be_saved,
    "recompute-all-non-inputs": lambda residual: False,
    "add-fwd-outputs": lambda residual: True,
    "safe-add-fwd-outputs": lambda residual: residual.can_be_saved,
}
SAVING_STRATEGIES = ("add-fwd-outputs", "safe-add-fwd-outputs")


def stitch(
    context: Context,
    backward: Backward,
    strategy: str | None = None,
    *,
    can_be_saved: Callable[[ir.Value], bool] = lambda _: True,
    shape_suffices: Callable[[ir.Value], bool] = lambda _: True,
    barriers: bool = False,
) -> None:
    """Recompute what the strategy does not keep. The caller provides the ports that remain.

    `barriers` is for a backward graph that a runtime will see in one piece with the forward one.
    """
    keeps, forward = KEEPS[strategy or context.options.stitch], backward.forward
    outputs = {context.effects.origin(value): value for value in reversed(forward.outputs)}

    @functools.cache
    def runs_loop(node: ir.Node) -> bool:
        """Return whether recomputing `node` would run one of the model's own loops again."""
        if is_op(node, "Loop", "Scan"):
            return any(not context.is_generated(value) for value in node.outputs)
        return any(runs_loop(inner) for body in bodies(node, context.model.functions) for inner in body.graph)

    def kept(value: ir.Value, node: ir.Node) -> bool:
        override = context.overrides.get(value.name or "")
        if context.effects.of_node(node):
            if override is False:
                context.warn("--recompute is ignored for what is random or has a side effect", node)
            return True
        only_shape = reads_only_shape(backward.values[value]) and facts_of(value).shape is not None
        residual = Residual(value in outputs, only_shape or can_be_saved(value))
        usual = keeps(residual) or (residual.can_be_saved and runs_loop(node))
        keep = usual if override is None else override
        if keep and not residual.can_be_saved:
            name = value.meta.get("saves", value).name
            raise AutodiffError(
                f"'{name}', from {describe(node)}, cannot be saved, because its shape may change "
                f"between iterations. Use --stitch safe-add-fwd-outputs, or --recompute '{name}'."
            )
        return keep

    for value in list(backward.values):
        _read_origin(context, backward, value)
    clones = []
    for node in reversed(forward):
        read = [value for value in node.outputs if value in backward.values]
        redo = read if is_op(node, "Constant") else [value for value in read if not kept(value, node)]
        if redo:
            clones.append(_recompute(context, backward, node, redo))
    if barriers and clones:
        schedule_rematerialisation(context, backward, clones[::-1])
    else:
        prepend(backward.graph, reversed(clones))
    for origin, output in outputs.items():
        if origin in backward.values and origin.producer() is not None and origin.graph is forward:
            backward.values[output] = backward.values.pop(origin)
    for value, port in list(backward.values.items()):
        if reads_only_shape(port) and shape_suffices(value):
            _narrow_to_shape(backward, value)


def _read_origin(context: Context, backward: Backward, value: ir.Value) -> ir.Value:
    """Read a value under its first name, so that it is never saved twice."""
    origin = context.effects.origin(value) if value.graph is backward.forward else value
    if origin is not value:
        if (name := value.name or "") in context.overrides:
            context.overrides.setdefault(origin.name or "", context.overrides[name])
        if value in backward.values:
            redirect(backward.values.pop(value), backward.port(origin))
    return origin


def _recompute(context: Context, backward: Backward, node: ir.Node, values: list[ir.Value]) -> ir.Node:
    cloner = Cloner(
        outer=lambda value: backward.port(_read_origin(context, backward, value)),
        rename=lambda name: context.names.fresh(f"{_stem(node, name)}/recomputed"),
        rename_node=lambda name: context.node_names.fresh(f"{name}/recomputed"),
    )
    clone = cloner.node(node)
    for value in values:
        redirect(backward.values.pop(value), cloner.copies[value])
    if context.last_stages:
        inside = [inner for graph in subgraphs(clone) for part in nested(graph) for inner in part]
        placement.mirror([clone, *inside], context.last_stages)
    return clone


def _stem(node: ir.Node, name: str) -> str:
    return f"{OWN_PREFIX}{name}" if is_op(node, "Constant") and not name.startswith(OWN_PREFIX) else name


def reads_only_shape(port: ir.Value) -> bool:
    return all(is_op(node, "Shape") and not node.attributes for node, _ in port.uses())


def shape_facts(value: ir.Value) -> Facts:
    rank = facts_of(value).rank
    return Facts(INT64, (unknown() if rank is None else rank,))


def _narrow_to_shape(backward: Backward, value: ir.Value) -> None:
    port = backward.values.pop(value)
    record(port, shape_facts(value))
    for node, _ in port.uses():
        node.op_type = "Identity"
    backward.shapes[value] = port


def splice(op: Builder, backward: Backward, connections: Mapping[ir.Value, Expr]) -> dict[ir.Value, Expr]:
    """Move a backward graph to where `op` is building, connect its ports, and return its gradients."""
    for port, x in connections.items():
        redirect(port, x.value)
    nodes = list(backward.graph)
    backward.graph.remove(nodes)
    op.graph.extend(nodes)
    return {value: op.wrap(gradient) for value, gradient in backward.gradients.items()}


def keeps_forward_model(options: Options) -> bool:
    """The strategies that recompute promise the forward half of a split as it was."""
    return options.split and options.stitch not in SAVING_STRATEGIES
