"""Gives each function a copy for each set of attributes that it is called with.

Rules need attributes as numbers. The copies have no overloads either, which onnxruntime cannot call from
inside a function.
"""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from onnx_autodiff.compiler.cloning import Cloner
from onnx_autodiff.compiler.functions import define, point_at
from onnx_autodiff.compiler.graphs import nested, operator_name, rewire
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
            given = [link for link in bodies(call, originals)[0].inputs if link.outer is not None]
            defaults = {name: x for name, x in function.attributes.items() if x.value is not None}
            attributes = defaults | {
                name: x for name, x in call.attributes.items() if name in function.attributes
            }
            settings = frozenset((name, _contents(attribute)) for name, attribute in attributes.items())
            key = (function.identifier(), settings, tuple(link.inner for link in given))
            if key not in bound:
                cloner = Cloner(outer=lambda omitted: None, attributes=attributes)
                graph = cloner.graph(function.graph, [link.inner for link in given])
                graph.meta["source"] = operator_name(call)
                bound[key] = define(model, function.domain, function.name, graph)
                pending.append(graph)
            call.attributes.clear()
            point_at(rewire(call, [link.outer for link in given], call.outputs), bound[key])


def _contents(attribute: ir.Attr) -> bytes:
    return ir.serde.serialize_attribute(attribute).SerializeToString(deterministic=True)
