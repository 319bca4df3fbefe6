"""Function specialisation: a copy for each set of attributes and omitted inputs that it is called with.

Rules need attributes as numbers. The copies have no overloads either, which onnxruntime cannot call from
inside a function.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.build.cloning import Cloner
from onnx_autodiff.compiler.graph.functions import define, point_at
from onnx_autodiff.compiler.graph.graphs import Names, all_nodes, is_op, nested, operator_name
from onnx_autodiff.compiler.graph.ports import bodies


def bind_attributes(model: ir.Model) -> None:
    _pass_numbers_as_inputs(model)
    originals = dict(model.functions)
    model.functions.clear()
    bound: dict[Hashable, ir.Function] = {}
    pending = [model.graph]
    while pending:
        calls = [
            node for graph in nested(pending.pop()) for node in graph if node.op_identifier() in originals
        ]
        for call in calls:
            function = originals[call.op_identifier()]
            omitted = tuple(inner for outer, inner in bodies(call, originals)[0].inputs if outer is None)
            defaults = {name: x for name, x in function.attributes.items() if x.value is not None}
            attributes = defaults | {
                name: x for name, x in call.attributes.items() if name in function.attributes
            }
            settings = frozenset((name, _contents(attribute)) for name, attribute in attributes.items())
            key = (function.identifier(), settings, omitted)
            if key not in bound:
                cloner = Cloner(attributes=attributes)
                graph = cloner.graph(function.graph)
                for reader, index in [use for value in omitted for use in cloner.copies[value].uses()]:
                    reader.replace_input_with(index, None)
                graph.meta["source"] = operator_name(call)
                bound[key] = define(model, function.domain, function.name, graph)
                pending.append(graph)
            call.attributes.clear()
            call.resize_inputs(len(function.inputs))
            point_at(call, bound[key])


def _pass_numbers_as_inputs(model: ir.Model) -> None:
    """Turn each float attribute that only Constant nodes read into an input, which needs no copies."""
    if not any(function.attributes for function in model.functions.values()):
        return
    names, nodes = Names.of_values(model), list(all_nodes(model))
    for function in model.functions.values():
        calls = [node for node in nodes if node.op_identifier() == function.identifier()]
        inside = [node for graph in nested(function.graph) for node in graph]
        for name, default in list(function.attributes.items()):
            readers = [x for x in inside if any(a.ref_attr_name == name for a in x.attributes.values())]
            numbers = [call.attributes.get(name, default).value for call in calls]
            plain = all(is_op(x, "Constant") and "value_float" in x.attributes for x in readers)
            if plain and all(isinstance(x, float) for x in numbers) and len(set(numbers)) > 1:
                for call, number in zip(calls, numbers, strict=True):
                    _append_argument(call, len(function.inputs), number, names.fresh(f"{call.name}/{name}"))
                _read_from_input(function, readers, ir.Value(name=names.fresh(name)))
                del function.attributes[name]


def _append_argument(call: ir.Node, position: int, number: float, name: str) -> None:
    value, setting = ir.Value(name=name), ir.AttrFloat32("value_float", number)
    call.prepend(ir.Node("", "Constant", [], [setting], outputs=[value], name=name))
    call.resize_inputs(position + 1)
    call.replace_input_with(position, value)


def _read_from_input(function: ir.Function, constants: Sequence[ir.Node], port: ir.Value) -> None:
    function.inputs.append(port)
    for node in constants:
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, port)


def _contents(attribute: ir.Attr) -> bytes:
    return bytes(ir.serde.serialize_attribute(attribute).SerializeToString(deterministic=True))
