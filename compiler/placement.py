"""Gives new nodes the metadata, devices and sharding of the forward nodes that they serve."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.effects import MODIFIES, SIDE_EFFECT
from onnx_autodiff.compiler.graphs import all_nodes


def last_stages(model: ir.Model) -> dict[ir.ModelConfiguration | None, int]:
    stages: dict[ir.ModelConfiguration | None, int] = {}
    for node in all_nodes(model):
        for entry in node.device_configurations:
            stages[entry.configuration] = max(stages.get(entry.configuration, 0), entry.pipeline_stage or 0)
    return stages


def inherit(nodes: Iterable[ir.Node], forward: ir.Node, counterparts: Mapping[ir.Value, ir.Value]) -> None:
    """`counterparts` maps a value of `nodes` to the port of `forward` that it is sharded like."""
    metadata = {
        key: text for key, text in forward.metadata_props.items() if key not in (SIDE_EFFECT, MODIFIES)
    }
    if not metadata and not forward.device_configurations:
        return
    for node in nodes:
        node.metadata_props.update(metadata)
        ports = [value for value in dict.fromkeys([*node.inputs, *node.outputs]) if value in counterparts]
        node.device_configurations = tuple(
            replace(
                entry,
                sharding_specs=tuple(
                    replace(spec, value=port)
                    for port in ports
                    for spec in entry.sharding_specs
                    if port is not None and spec.value is counterparts[port]
                ),
            )
            for entry in forward.device_configurations
        )


def mirror(nodes: Iterable[ir.Node], last: Mapping[ir.ModelConfiguration | None, int]) -> None:
    """The last pipeline stage S turns round, and the way back is numbered onwards: s becomes 2S - s."""
    for node in nodes:
        node.device_configurations = tuple(
            entry
            if entry.pipeline_stage is None
            else replace(entry, pipeline_stage=2 * last[entry.configuration] - entry.pipeline_stage)
            for entry in node.device_configurations
        )


def shard_like(node: ir.Node, port: ir.Value, inside: ir.Value) -> None:
    """Give a port of a call the sharding that the tensor has inside the graph that is called."""
    entries = {entry.configuration: entry for entry in node.device_configurations}
    for neighbour in inside.producer(), *inside.consumers():
        for found in neighbour.device_configurations if neighbour is not None else ():
            entry = entries.get(found.configuration, ir.NodeDeviceConfiguration(found.configuration))
            specs = [replace(spec, value=port) for spec in found.sharding_specs if spec.value is inside]
            if specs and all(spec.value is not port for spec in entry.sharding_specs):
                entries[found.configuration] = replace(
                    entry, sharding_specs=(*entry.sharding_specs, specs[0])
                )
    node.device_configurations = tuple(entries.values())
