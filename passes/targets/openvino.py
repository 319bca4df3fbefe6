"""Avoids standard forms that OpenVINO refuses, or computes wrongly without a word."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.graph.graphs import (
    all_graphs,
    captures,
    is_op,
    nested,
    operands,
    replace_input,
    rewire,
    subgraphs,
)
from onnx_autodiff.compiler.graph.op_sets import VIEWS, source_through
from onnx_autodiff.compiler.graph.ports import MAP, loop_body
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import TrainingModel

_MOST_CARRIED_BYTES = 2**17
_T = ir.DataType
_LOWEST = dict.fromkeys([_T.FLOAT16, _T.FLOAT, _T.DOUBLE], -math.inf) | {
    x: x.min for x in (_T.INT32, _T.INT64)
}


def avoid_captures(training: TrainingModel) -> None:
    """Pass captures in as states or copies.

    OpenVINO loads no Scan that captures a variable, and mistakes a captured output for a result.
    """
    for graph in training.graphs:
        outputs = {value for value in graph.outputs if value.producer() is not None}
        for node in list(graph):
            if not subgraphs(node) or not _is_added(training, node):
                continue
            op = Builder(training.context, prefix=f"{node.name}/captured")
            captured = list(dict.fromkeys(x for inner in subgraphs(node) for x in captures(inner)))
            variables = [value for value in captured if not _is_constant(training, value)]
            if is_op(node, "Scan") and _can_carry(training, node, variables):
                _carry(op, node, variables)
                continue
            for value in filter(outputs.__contains__, captured):
                _read_inside(node, value, op.copy(op.wrap(value)).value)
            node.prepend(placement.accompany(op.release(), node))


def _is_constant(training: TrainingModel, value: ir.Value) -> bool:
    """Return whether OpenVINO takes `value` for a constant, as it does every initializer that stays one."""
    is_fed = value.is_graph_input() and training.options.weights == "inputs"
    return (value.is_initializer() and not is_fed) or is_op(value.producer(), "Constant")


def _can_carry(training: TrainingModel, scan: ir.Node, values: list[ir.Value]) -> bool:
    """Return whether the captures may become states. onnxruntime copies those, which costs a large LSTM 5%.

    So large ones wait for `--weights inputs`, without which OpenVINO cannot train anyway.
    """
    facts = list(map(facts_of, values))
    if not values or any(x.containers or x.shape is None for x in facts):
        return False
    # onnxruntime needs the results' ranks, and may only be able to infer them from captured constants.
    if any(value.shape is None for value in loop_body(scan).graph.outputs):
        return False
    is_cheap = MAP not in scan.meta and sum(x.nbytes or 0 for x in facts) <= _MOST_CARRIED_BYTES
    return is_cheap or training.options.weights == "inputs"


def _carry(op: Builder, scan: ir.Node, values: list[ir.Value]) -> None:
    """Hand `values` through the iterations, as states that do not change."""
    body = loop_body(scan)
    count, inside = len(body.carried), Builder(op.context, body.graph, f"{scan.name}/captured")
    finals = []
    for index, value in enumerate(values, count):
        facts = facts_of(value).without_data()
        state = inside.placeholder(f"{value.name}/carried", facts)
        _read_inside(scan, value, state.value)
        body.graph.inputs.insert(index, control_flow.declare_numbers(state.value, facts))
        control_flow.add_output(inside, state)
        body.graph.outputs.insert(index, body.graph.outputs.pop())
        finals.append(op.placeholder(f"{value.name}/unchanged", facts).value)
    inputs, outputs = list(scan.inputs), list(scan.outputs)
    inputs[count:count], outputs[count:count] = values, finals
    rewire(scan, inputs, outputs)


def _read_inside(node: ir.Node, old: ir.Value, new: ir.Value) -> None:
    inner = {graph for subgraph in subgraphs(node) for graph in nested(subgraph)}
    for reader, index in old.uses():
        if reader.graph in inner:
            replace_input(reader, index, new)


def copy_branch_results(training: TrainingModel) -> None:
    """Copy the dynamic results of each added If.

    OpenVINO may reuse the memory of an If's dynamic result too early, but not if an Expand reads it.
    """
    for node in training.nodes:
        if not is_op(node, "If") or not _is_added(training, node):
            continue
        op = Builder(training.context, prefix=f"{node.name}/result")
        for value in node.outputs:
            facts, readers = facts_of(value), value.uses()
            if readers and facts.static_shape is None and not facts.containers:
                copy = op.Expand(op.wrap(value), op.Shape(op.wrap(value)))
                for reader, index in readers:
                    replace_input(reader, index, op.known_as(copy, facts).value)
        node.append(placement.accompany(op.release(), node))


def copy_shifted_states(training: TrainingModel) -> None:
    """Copy each next state that is a view of another input of its body.

    OpenVINO loads an iteration's inputs in turn, and overwrites a next state that is a view of one.
    """
    for node in training.nodes:
        if not is_op(node, "Loop", "Scan"):
            continue
        body = loop_body(node)
        op = Builder(training.context, body.graph, f"{node.name}/state")
        for state in body.carried:
            viewed, x = source_through(state.next, *VIEWS, "Split"), op.wrap(state.next)
            is_shifted = (
                viewed in body.graph.inputs and viewed is not state.current and not x.facts.containers
            )
            if is_shifted and training.context.is_generated(state.next) and x.facts.dtype in _LOWEST:
                # It would drop an Identity, or a sum with 0.
                copy = op.Max(x, _LOWEST[x.dtype])
                index = body.graph.outputs.index(state.next)
                body.graph.outputs[index] = control_flow.declare_numbers(copy.value, x.facts)


def separate_square_weights(training: TrainingModel) -> None:
    """Give each added product its own copy of a square constant weight.

    OpenVINO caches a packed constant by its address and shape, so it mistakes a square one's transpose.

    It folds a CastLike into a copy, where onnxruntime drops the node.
    """
    for model in training.models:
        fixed: set[ir.Value] = set()
        for graph in all_graphs(model):
            fixed.update(value for value in graph.initializers.values() if _is_constant(training, value))
            for node in list(graph):
                if is_op(node, "Shape", "Size") or all(value in fixed for value in operands(node)):
                    fixed.update(node.outputs)
                elif _may_mistake_weight(node) and node.inputs[1] in fixed and _is_added(training, node):
                    op = Builder(training.context, prefix=node.name or node.op_type)
                    x, weight = map(op.wrap, operands(node)[:2])
                    replace_input(node, 1, op.CastLike(weight, x).value)
                    node.prepend(placement.accompany(op.release(), node))


def _may_mistake_weight(node: ir.Node) -> bool:
    if not is_op(node, "Gemm", "MatMul"):
        return is_op(node, "Conv", "ConvTranspose")
    sides = (facts_of(operands(node)[1]).shape or (None, None))[-2:]
    return len(sides) == 2 and (sides[0] == sides[1] or not all(isinstance(n, int) for n in sides))


def _is_added(training: TrainingModel, node: ir.Node) -> bool:
    return any(training.context.is_generated(value) for value in node.outputs)
