"""Dequantizes each integer weight just before the compiler's node that reads it.

A runtime would otherwise fold all of them into float constants as it loads the model, or keep the forward
pass's copies until the backward pass. Behind a barrier, one layer is unpacked at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.analysis.effects import RANDOM_OPERATORS
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.barriers import can_be_waited_for, token, wait_for
from onnx_autodiff.compiler.build.cloning import Cloner
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.graph.graphs import is_op, replace_input, subgraphs
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import TrainingModel

# A smaller weight costs less as floats than its barrier does in time.
_FEWEST_ENTRIES = 2**13


def unpack_late(training: TrainingModel) -> None:
    for model in training.models:
        constants = {x for x in model.graph.initializers.values() if not x.is_graph_input()}
        if unpacked := set(filter(_is_integer_weight, constants)):
            for node in _outside_loops(training.context, model.graph):
                read = [x for x in node.inputs if x is not None]
                if _is_pure(node) and constants.issuperset(read):
                    constants.update(node.outputs)
                    unpacked.update(() if unpacked.isdisjoint(read) else filter(_is_large, node.outputs))
                elif training.context.is_generated(node):
                    waited = [x for x in read if x not in constants and can_be_waited_for(x)]
                    for index, x in enumerate(node.inputs):
                        if waited and x in unpacked and not _is_integer_weight(x):
                            _recompute_for(training.context, node, index, waited)


def _recompute_for(context: Context, reader: ir.Node, index: int, waited: list[ir.Value]) -> None:
    """Give `reader` its own copy of the nodes behind one input, which start once `waited` exist."""
    op = Builder(context, prefix=f"{reader.name}/unpack")
    cloner = Cloner(rename=context.names.fresh, rename_node=context.node_names.fresh)
    until, nodes = token(op, waited), []

    def clone(value: ir.Value | None) -> None:
        if value is None or value in cloner.copies or not _is_large(value) or not (node := value.producer()):
            return
        for operand in node.inputs:
            clone(operand)
        copy = cloner.node(node)
        # A barrier is a Reshape, which takes nothing narrower than a byte.
        delayable = [i for i, x in enumerate(node.inputs) if x is not None and _bits(x) >= 8]
        if delayable and not any(x in cloner.copies for x in node.inputs):
            wait_for(op, copy, delayable[0], until)
        nodes.extend([*op.release(), copy])

    clone(weight := reader.inputs[index])
    assert weight is not None
    reader.prepend(placement.accompany(nodes, reader))
    replace_input(reader, index, cloner.copies[weight])


def _outside_loops(context: Context, graph: ir.Graph) -> Iterator[ir.Node]:
    """A recurrence would unpack its weight at every step. A loop over chunks, with its own rule, may."""
    for node in list(graph):
        yield node
        if is_op(node, "If") or context.source_name(node) in context.supplied:
            for inner in subgraphs(node):
                yield from _outside_loops(context, inner)


def _is_pure(node: ir.Node) -> bool:
    return not (node.domain or subgraphs(node) or node.op_type in RANDOM_OPERATORS)


def _is_large(value: ir.Value) -> bool:
    facts = facts_of(value)
    return facts.static_shape is not None and math.prod(facts.static_shape) >= _FEWEST_ENTRIES


def _is_integer_weight(value: ir.Value) -> bool:
    return value.is_initializer() and _is_large(value) and 0 < _bits(value) <= 8


def _bits(value: ir.Value) -> int:
    dtype = facts_of(value).dtype
    return 0 if dtype is None or dtype in (ir.DataType.STRING, ir.DataType.BOOL) else dtype.bitwidth
