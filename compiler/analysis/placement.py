"""Device placement: new nodes inherit the metadata, devices and sharding of the nodes that they serve."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.effects import MODIFIES, SIDE_EFFECT
from onnx_autodiff.compiler.graph.graphs import all_nodes


def last_stages(model: ir.Model) -> dict[ir.ModelConfiguration | None, int]:
    stages: dict[ir.ModelConfiguration | None, int] = {}
    for node in all_nodes(model):
        for entry in node.device_configurations:
            stages[entry.configuration] = max(stages.get(entry.configuration, 0), entry.pipeline_stage or 0)
    return stages


def inherit(nodes: Iterable[ir.Node], forward: ir.Node, counterparts: Mapping[ir.Value, ir.Value]) -> None:
    """Copy the metadata, devices and sharding of `forward` to `nodes`.

    `counterparts` maps a value of `nodes` to the port of `forward` that it is sharded like.
    """
    metadata = {
        key: text for key, text in forward.metadata_props.items() if key not in (SIDE_EFFECT, MODIFIES)
    }
    if not metadata and not forward.device_configurations:
        return
    for node in nodes:
        node.metadata_props.update(metadata)
        for entry in forward.device_configurations:
            specs = [
                replace(spec, value=port)
                for port in (*node.inputs, *node.outputs)
                for spec in entry.sharding_specs
                if port is not None and port in counterparts and spec.value is counterparts[port]
            ]
            _merge(node, replace(entry, sharding_specs=tuple(specs)))


def accompany(nodes: list[ir.Node], served: ir.Node) -> list[ir.Node]:
    """Return `nodes`, placed and scheduled like the finished node that they replace or prepare for."""
    inherit(nodes, served, {})
    for node in nodes:
        node.meta.update(served.meta)
    return nodes


def mirror(nodes: Iterable[ir.Node], last: Mapping[ir.ModelConfiguration | None, int]) -> None:
    """Mirror pipeline stages for the backward pass: with S the last stage, s becomes 2S - s."""
    for node in nodes:
        node.device_configurations = tuple(
            entry
            if entry.pipeline_stage is None
            else replace(entry, pipeline_stage=2 * last[entry.configuration] - entry.pipeline_stage)
            for entry in node.device_configurations
        )


def shard_like(node: ir.Node, port: ir.Value, inside: ir.Value) -> None:
    """Give a port of a call the sharding that the tensor has inside the graph that is called."""
    for neighbour in inside.producer(), *inside.consumers():
        for entry in neighbour.device_configurations if neighbour is not None else ():
            if specs := [replace(spec, value=port) for spec in entry.sharding_specs if spec.value is inside]:
                _merge(node, ir.NodeDeviceConfiguration(entry.configuration, tuple(specs)))


def _merge(node: ir.Node, new: ir.NodeDeviceConfiguration) -> None:
    """Add a stage and sharding to a node, wherever it has none yet."""
    entries = {entry.configuration: entry for entry in node.device_configurations}
    old = entries.get(new.configuration, replace(new, sharding_specs=()))
    specs: dict[ir.Value | None, ir.ShardingSpec] = {}
    for spec in *old.sharding_specs, *new.sharding_specs:
        specs.setdefault(spec.value, spec)
    stage = new.pipeline_stage if old.pipeline_stage is None else old.pipeline_stage
    entries[new.configuration] = ir.NodeDeviceConfiguration(new.configuration, tuple(specs.values()), stage)
    node.device_configurations = tuple(entries.values())
