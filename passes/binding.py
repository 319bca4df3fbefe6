"""Gives each function a copy for each set of attributes and omitted inputs that it is called with.

Rules need attributes as numbers. The copies have no overloads either, which onnxruntime cannot call from
inside a function.
"""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from onnx_autodiff.compiler.cloning import Cloner
from onnx_autodiff.compiler.functions import define, point_at
from onnx_autodiff.compiler.graphs import nested, operator_name
from onnx_autodiff.compiler.ports import bodies


def bind_attributes(model: ir.Model) -> None:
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


def _contents(attribute: ir.Attr) -> bytes:
    return bytes(ir.serde.serialize_attribute(attribute).SerializeToString(deterministic=True))
