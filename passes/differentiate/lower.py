"""Lowering: operators on a gradient's path that have no rule are decomposed into those that have one.

What is left without a rule is reported, all at once.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.analysis.effects import SIDE_EFFECT
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.quantized import computes_on_codes
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.errors import AutodiffError, Unsupported
from onnx_autodiff.compiler.graph.graphs import describe, operands, subgraphs
from onnx_autodiff.compiler.messages import abridged
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of
from onnx_autodiff.compiler.shapes.onnx_inference import schema_of, type_proto
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.base.results import Selection

_MOST_NAMED = 5
_NCHWC_ADVICE = (
    "its memory layout belongs to one processor; use the original model, or optimise it at "
    "ORT_ENABLE_EXTENDED or a lower level"
)


def require_rules(blocked: Mapping[str, Sequence[ir.Node]]) -> None:
    if blocked:
        raise AutodiffError(_report(blocked))


def decompose_path(
    context: Context, selection: Selection, assumed: Selection | None = None
) -> dict[str, list[ir.Node]]:
    """Return the nodes that still block a gradient, by reason. `assumed` is for inferring shapes again."""
    while True:
        blocked: dict[str, list[ir.Node]] = defaultdict(list)
        changed = False
        on_path = _on_path(
            context, context.model.graph, selection.wrt, selection.of, set(selection.stopped), set()
        )
        # One builder serves the top graph, so that its layers share their masks and tables.
        shared = None if context.last_stages else Builder(context)
        for node in dict.fromkeys(on_path):
            is_plain = node.graph is context.model.graph and SIDE_EFFECT not in node.metadata_props
            try:
                changed |= _lower(shared if shared and is_plain else Builder(context), context, node)
            except Unsupported as error:
                blocked[f"{context.source_name(node)}: {error}"].append(node)
                shared = None  # It may hold half a decomposition.
        if not changed:
            return blocked
        annotate(context, assumed)


def decompose_graph(
    context: Context, graph: ir.Graph, wrt: Sequence[ir.Value], of: Sequence[ir.Value]
) -> None:
    """Lower a graph that was just built, and is not yet part of the model."""
    while sum(
        _lower(Builder(context), context, x) for x in list(_on_path(context, graph, wrt, of, (), set()))
    ):
        pass


def _on_path(
    context: Context,
    graph: ir.Graph,
    wrt: Sequence[ir.Value],
    of: Sequence[ir.Value],
    stopped: Collection[ir.Value],
    seen: set[tuple[object, ...]],
) -> Iterator[ir.Node]:
    if (task := (graph, tuple(wrt), tuple(of))) in seen:
        return
    seen.add(task)
    active = context.activity.active(graph, wrt, of, stopped)
    for node in graph:
        seeded = [value for value in node.outputs if value in active and value not in stopped]
        if seeded and not active.isdisjoint(operands(node)):
            yield node
            for inner in (
                context.activity.tasks(node, active, seeded) if context.transparent_bodies(node) else ()
            ):
                yield from _on_path(context, inner.body.graph, inner.wrt, inner.of, (), seen)


def _lower(op: Builder, context: Context, node: ir.Node) -> bool:
    name = context.source_name(node)
    if name in context.supplied:
        return False
    if context.is_sealed(node):
        raise Unsupported("it is marked autodiff.recursive=false, so it needs a gradient from --gradient")
    if node.op_identifier() in context.model.functions:
        return False
    if computes_on_codes(node):
        raise Unsupported("it has no gradient rule for quantized integers; dequantize its operands first")
    with op.serving(node.name or name) as emitted:
        results = context.decompose(op, node, _inputs(op, node))
        if results is None and context.rule_for(node) is not None:
            if node.graph is context.model.graph:
                node.prepend(op.release())  # A later decomposition may share what this one tried.
            return False
        substitute(op, node, _inline_schema_body(op, node) if results is None else results)
    placement.inherit(emitted, node, {})
    for new in emitted if SIDE_EFFECT in node.metadata_props else ():
        new.metadata_props[SIDE_EFFECT] = node.metadata_props[SIDE_EFFECT]
    return True


def _inline_schema_body(op: Builder, node: ir.Node) -> list[Expr | None]:
    context = op.context
    opset = context.model.opset_imports.get(node.domain, 1)
    schema = schema_of(node.domain, node.op_type, opset)
    # A body would take the node's subgraph by reference, and what that captures would go unseen.
    if schema is None or subgraphs(node) or (body := _schema_body(schema, node, opset)) is None:
        raise Unsupported(
            _NCHWC_ADVICE if node.domain == "com.microsoft.nchwc" else "it has no gradient rule"
        )
    proto = onnx.FunctionProto.FromString(body)
    # A body lists the optional outputs that it leaves out, too.
    listed, produced = list(proto.output), {name for inner in proto.node for name in inner.output}
    proto.output[:] = [name for name in listed if name in produced]
    function = ir.serde.deserialize_function(proto)
    defaults = [x.default_value for x in schema.attributes.values() if x.default_value.name]
    attributes = {x.name: ir.serde.deserialize_attribute(x) for x in defaults} | dict(node.attributes)
    arguments = dict(itertools.zip_longest(function.inputs, _inputs(op, node)))
    results = dict(zip(proto.output, op.inline(function.graph, arguments, attributes), strict=True))
    return [results.get(name) for name in listed]


def _inputs(op: Builder, node: ir.Node) -> list[Expr | None]:
    return [None if value is None else op.wrap(value) for value in node.inputs]


def _schema_body(schema: onnx.defs.OpSchema, node: ir.Node, opset: int) -> bytes | None:
    """Return the standard's own definition of an operator in terms of others."""
    native: Any = schema
    if versions := [
        version for version in native.context_dependent_function_opset_versions if version <= opset
    ]:
        types = [type_proto(facts_of(x) if x else Facts()).SerializeToString() for x in node.inputs]
        described = ir.serde.serialize_node(node).SerializeToString()
        try:
            body = native.get_context_dependent_function_with_opset_version(max(versions), described, types)
        except (RuntimeError, ValueError) as error:
            raise Unsupported(f"onnx cannot expand it ({error})") from error
    elif versions := [version for version in native.function_opset_versions if version <= opset]:
        body = native.get_function_with_opset_version(max(versions))
    else:
        return None
    if not body:
        raise Unsupported("onnx cannot expand it; declare its inputs' types and shapes in the model")
    return bytes(body)


def _report(blocked: Mapping[str, Sequence[ir.Node]]) -> str:
    lines = ["These operators lie on a gradient's path, and cannot be differentiated:"]
    for reason, nodes in blocked.items():
        lines.append(f"  {reason}")
        lines += [f"    {line}" for line in abridged(list(map(describe, nodes)), _MOST_NAMED)]
    lines.append(
        "Supply a backward graph with --gradient DOMAIN::NAME=FILE.onnx, cut the path with --stop-gradient "
        "on the node's output, or --freeze the weights before it."
    )
    return "\n".join(lines)
