"""Turns what a Scan captures into states, which a runtime cannot take for constants."""

from __future__ import annotations

import onnx_ir as ir

from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.graph.graphs import captures, is_op, nested, replace_input, rewire, subgraphs
from onnx_autodiff.compiler.graph.ports import loop_body
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import TrainingModel


def carry_conditions(training: TrainingModel) -> None:
    """Hide the conditions of the Ifs in each added Scan from onnxruntime's constant folding.

    Where that inlines a branch inside a body and then folds a Shape of its result, it deletes the result.
    A condition that is known here needs no hiding, since such a Shape has been folded already.
    """
    for scan in training.nodes:
        if not is_op(scan, "Scan") or not training.context.is_generated(scan):
            continue
        body = loop_body(scan).graph
        conditions = {node.inputs[0] for node in body.all_nodes() if is_op(node, "If")}
        hidden = [x for x in captures(body) if x in conditions and facts_of(x).constant is None]
        if hidden:
            carry(
                Builder(training.context, prefix=f"{scan.name}/captured"), scan, list(dict.fromkeys(hidden))
            )


def carry(op: Builder, scan: ir.Node, values: list[ir.Value]) -> None:
    """Hand `values` through the iterations, as states that do not change."""
    body = loop_body(scan)
    count, inside = len(body.carried), Builder(op.context, body.graph, f"{scan.name}/captured")
    finals = []
    for index, value in enumerate(values, count):
        facts = facts_of(value).without_data()
        state = inside.placeholder(f"{value.name}/carried", facts)
        read_inside(scan, value, state.value)
        body.graph.inputs.insert(index, control_flow.declare_numbers(state.value, facts))
        control_flow.add_output(inside, state)
        body.graph.outputs.insert(index, body.graph.outputs.pop())
        finals.append(op.placeholder(f"{value.name}/unchanged", facts).value)
    inputs, outputs = list(scan.inputs), list(scan.outputs)
    inputs[count:count], outputs[count:count] = values, finals
    rewire(scan, inputs, outputs)


def read_inside(node: ir.Node, old: ir.Value, new: ir.Value) -> None:
    inner = {graph for subgraph in subgraphs(node) for graph in nested(subgraph)}
    for reader, index in old.uses():
        if reader.graph in inner:
            replace_input(reader, index, new)
