"""The instrumented copy of a training model: no calls, seeded random operators, no half precision."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_autodiff.compiler.graph import graphs
from onnx_autodiff.compiler.shapes.facts import HALF_TYPES, facts_of
from onnx_autodiff.passes.base.infer_shapes import infer_top_graph

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def is_random(node: ir.Node) -> bool:
    if graphs.is_op(node, "Dropout") and len(node.inputs) == 3 and node.inputs[2] is not None:
        training = ir.convenience.get_const_tensor(node.inputs[2])
        return training is None or node.inputs[2].is_graph_input() or bool(training.numpy().any())
    return graphs.is_op(node, *_RANDOM)


def random_tensors(graph: ir.Graph) -> set[str]:
    """Return the names of the tensors of `graph` that depend on a random operator."""
    found: set[ir.Value] = set()
    for node in graph:
        inner = (n for subgraph in graphs.subgraphs(node) for g in graphs.nested(subgraph) for n in g)
        if is_random(node) or any(map(is_random, inner)) or not found.isdisjoint(graphs.operands(node)):
            found.update(node.outputs)
    return {str(value.name) for value in found}


def inline_calls(model: ir.Model) -> None:
    if model.functions:
        InlinePass()(model)


def seed_random_operators(model: ir.Model, first_seed: int) -> bool:
    """Seed each random operator, so that every new session repeats it. Return whether there is one."""
    nodes = list(filter(is_random, graphs.all_nodes(model)))
    for seed, node in enumerate(nodes, first_seed):
        takes_integer = node.op_type == "Dropout"
        node.attributes.add(ir.AttrInt64("seed", seed) if takes_integer else ir.AttrFloat32("seed", seed))
    return bool(nodes)


def make_deterministic(model: ir.Model) -> set[str]:
    """Switch Dropout off, and return the names of the outputs that are still random."""
    for node in graphs.all_nodes(model):
        if graphs.is_op(node, "Dropout"):
            node.resize_inputs(1)
    return random_tensors(model.graph).intersection(str(y.name) for y in model.graph.outputs)


def round_to_float16(model: ir.Model) -> None:
    """Widen the model, but round each result to the half type that it had, which onnxruntime often skips."""
    infer_top_graph(model)
    results = [x for node in graphs.all_nodes(model) for x in node.outputs if facts_of(x).dtype in HALF_TYPES]
    widen_float16(model)
    for number, value in enumerate(results):
        readers, tape, producer = list(value.uses()), ir.tape.Tape(), value.producer()
        if facts_of(value).containers or not readers or producer is None:
            continue
        rounded = tape.op("Cast", [value], {"to": facts_of(value).dtype})
        # Two casts in a row would be removed.
        wide = tape.op("Cast", [tape.op("Identity", [rounded])], {"to": ir.DataType.FLOAT})
        for index, node in enumerate(tape.nodes):
            node.name = node.outputs[0].name = f"{graphs.OWN_PREFIX}rounded/{number}_{index}"
        producer.append(tape.nodes)
        for node, index in readers:
            node.replace_input_with(index, wide)


def widen_float16(model: ir.Model) -> bool:
    """Make every half-precision tensor float32, whose rounding hides no error.

    Return whether there was one.
    """
    widened = False
    for graph in graphs.all_graphs(model):
        for value in graphs.defined(graph):
            if value.dtype in HALF_TYPES:
                value.dtype, widened = ir.DataType.FLOAT, True
            if value.const_value is not None and value.const_value.dtype in HALF_TYPES:
                value.const_value, widened = _widened(value.const_value), True
        for node in graph:
            widened |= _widen_attributes(node)
    return widened


def _widen_attributes(node: ir.Node) -> bool:
    replacements = []
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in HALF_TYPES:
            replacements.append(ir.AttrTensor(name, _widened(attribute.value)))
        elif (
            attribute.type == ir.AttributeType.INT
            and name in _TYPE_ATTRIBUTES
            and attribute.value in HALF_TYPES
        ):
            replacements.append(ir.AttrInt64(name, ir.DataType.FLOAT))
    for attribute in replacements:
        node.attributes.add(attribute)
    return bool(replacements)


def _widened(tensor: Any) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
