"""Cloning: copies of nodes and graphs that read other values, with attribute references filled in.

onnx-ir only clones whole graphs, and keeps their names and references.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import renamed_placement
from onnx_autodiff.compiler.shapes.facts import facts_of, record


@dataclass
class Cloner:
    # What to read in place of a value that was not copied. None leaves the input out.
    outer: Callable[[ir.Value], ir.Value | None] = lambda value: value
    rename: Callable[[str], str] = lambda name: name
    rename_node: Callable[[str], str] = lambda name: name
    # What references to a function's attributes stand for. One that is missing here is left out.
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)
    copies: dict[ir.Value, ir.Value] = field(default_factory=dict)

    def read(self, value: ir.Value | None) -> ir.Value | None:
        return None if value is None else self.copies.get(value) or self.outer(value)

    def value(self, value: ir.Value) -> ir.Value:
        copy = self.copies[value] = ir.Value(
            name=value.name and self.rename(value.name),
            type=value.type,
            shape=value.shape,
            const_value=value.const_value,
        )
        record(copy, facts_of(value))
        return copy

    def node(self, node: ir.Node) -> ir.Node:
        inputs = [self.read(value) for value in node.inputs]
        attributes = [copy for a in node.attributes.values() if (copy := self._attribute(a)) is not None]
        outputs = [self.value(value) for value in node.outputs]
        ports = zip([*node.inputs, *node.outputs], [*inputs, *outputs], strict=True)
        return ir.Node(
            node.domain,
            node.op_type,
            inputs,
            attributes,
            overload=node.overload,
            outputs=outputs,
            name=self.rename_node(node.name or node.op_type),
            metadata_props=dict(node.metadata_props),
            device_configurations=renamed_placement(
                node.device_configurations, {old: new for old, new in ports if old and new}
            ),
        )

    def graph(self, graph: ir.Graph) -> ir.Graph:
        inputs = [self.value(value) for value in graph.inputs]
        initializers = [self.copies.get(x) or self.value(x) for x in graph.initializers.values()]
        nodes = [self.node(node) for node in graph]
        return ir.Graph(
            inputs,
            [self.copies[value] for value in graph.outputs],
            nodes=nodes,
            initializers=initializers,
            opset_imports=dict(graph.opset_imports),
            name=graph.name,
            metadata_props=dict(graph.metadata_props),
        )

    def _attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        if attribute.ref_attr_name is not None:
            given = self.attributes.get(attribute.ref_attr_name)
            return given and self._attribute(ir.Attr(attribute.name, given.type, given.value))
        if attribute.type == ir.AttributeType.GRAPH:
            return ir.AttrGraph(attribute.name, self.graph(attribute.value))
        return attribute
