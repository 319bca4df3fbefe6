"""The JVP of one node from its VJP. That is linear in its seed, so its own VJP for the seed is the JVP."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import gradient_facts
from onnx_autodiff.compiler.autodiff.guards import strong_zero
from onnx_autodiff.compiler.autodiff.registry import Composite, Selected, call
from onnx_autodiff.compiler.autodiff.reverse import backpropagate
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.autodiff.summation import zeros
from onnx_autodiff.compiler.build.expr import Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph.graphs import is_op
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.differentiate.lower import decompose_graph
from onnx_autodiff.passes.modes.bodies import Tangents


def elementwise_tangent(s: Site, composite: Composite, tangents: Tangents, *, is_steep: bool) -> Expr | None:
    """The Jacobian is diagonal, and so its own transpose: each operand's tangent goes through the VJP.

    Where the slope `is_steep`, a tangent of 0 stays 0. So does an infinite one where the slope is 0.
    """
    op, y = s.op, s.node.outputs[0]
    inputs, dtype = _inputs(s, composite), gradient_facts(y).dtype
    assert dtype is not None

    def through(g: Expr, x: Expr) -> list[Expr | Selected]:
        yielded = call(composite.rule.function, [s, g, *inputs], composite.keywords)
        return [result for target, result in yielded if target is x]

    terms = []
    for x in inputs:
        if x is None or x.source is None or x.source not in tangents:
            continue
        t = tangents[x.source].cast(dtype)
        if facts_of(y).shape == () and x.facts.shape != ():  # A bound of Clip may be a vector of one entry.
            t = t.reshape([])
        slopes = through(op.constant(1, dtype), x) if s.unbounded else []
        for position, result in enumerate(through(t, x)):
            if isinstance(result, Selected):
                terms.append(op.where(result.mask, result.gradient, 0))
                continue
            term = op.wrap(result.value)
            if term.value is not t.value:
                for factor in [t] * is_steep + slopes[position : position + 1]:
                    assert isinstance(factor, Expr)
                    term = strong_zero(term, factor)
            terms.append(term.cast(dtype))
    return sum(terms[1:], terms[0]).expand_as(op.wrap(y)) if terms else None


def transposed_tangents(
    s: Site, composite: Composite, tangents: Tangents, outputs: Sequence[ir.Value]
) -> tuple[dict[ir.Value, Expr], list[ir.Value]]:
    """Return the tangents of `outputs`, and the seeds of zeros that stood in. Only their shapes are read."""
    op, rule, node = s.op, composite.rule, s.node
    if not rule.multi_output and list(outputs) != [node.outputs[0]]:
        raise Unsupported("only its first output has a gradient rule")
    seeds = {y: op.copy(replace(zeros(op.wrap(y)), facts=gradient_facts(y))) for y in outputs}
    gs, directions = [seeds.get(y) for y in node.outputs], {}
    with op.scope("transposed") as graph:
        arguments = [s, gs if rule.multi_output else gs[0], *_inputs(s, composite)]
        for x, result in call(rule.function, arguments, composite.keywords):
            if x.source in tangents:
                g = op.where(result.mask, result.gradient, 0) if isinstance(result, Selected) else result
                directions[op.copy(replace(g, facts=gradient_facts(x.source))).value] = tangents[x.source]
    wrt = [seed.value for seed in seeds.values()]
    decompose_graph(s.context, graph, wrt, list(directions))
    seeded, own = s.context.activity.varied(graph, wrt), set(graph.all_nodes())
    found = backpropagate(op, graph, wrt, {g: t.value for g, t in directions.items()}, sparse=wrt)
    if s.context.source_name(node) in s.context.supplied and _is_read(seeded, own):
        raise Unsupported("its supplied gradient is not linear in the seed, so it has no forward mode")
    return {y: found[seed.value] for y, seed in seeds.items() if seed.value in found}, wrt


def _inputs(s: Site, composite: Composite) -> list[Expr | None]:
    return [None if x is None else s.read(x) for x in composite.inputs]


def _is_read(values: set[ir.Value], own: set[ir.Node]) -> bool:
    readers = (node for value in values for node in value.consumers() if node not in own)
    return not all(is_op(node, "Shape", "Size") for node in readers)
