"""Walking and editing onnx-ir graphs, with the values that subgraphs capture taken into account."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Generic, TypeAlias, TypeVar

import onnx_ir as ir

Item = TypeVar("Item")
Placement: TypeAlias = tuple[ir.NodeDeviceConfiguration, ...]

# The names of the constants that the compiler adds start with this, so that none is taken for a weight.
OWN_PREFIX = "autodiff/"


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """Return the graphs that a node holds as attributes."""
    found: list[ir.Graph] = []
    for attribute in node.attributes.data.values():  # Far quicker than through the UserDict.
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            found.append(attribute.value)
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            found.extend(attribute.value)
    return found


def nested(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield `graph`, and then every graph beneath it. A graph may be edited before the next is asked for."""
    yield graph
    for node in list(graph):
        for subgraph in subgraphs(node):
            yield from nested(subgraph)


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    for root in model.graph, *(function.graph for function in model.functions.values()):
        yield from nested(root)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for graph in all_graphs(model):
        yield from list(graph)


def defined(graph: ir.Graph) -> list[ir.Value]:
    """Return the named values that `graph` itself defines, in file order."""
    produced = (output for node in graph for output in node.outputs if output.name)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *produced]))


def captures(graph: ir.Graph) -> list[ir.Value]:
    """Return the values from outer scopes that `graph` reads."""
    own = set(defined(graph))
    read = [*(value for node in graph for value in operands(node)), *graph.outputs]
    return [value for value in dict.fromkeys(read) if value not in own]


def operands(node: ir.Node) -> list[ir.Value]:
    """Return everything that a node reads: its inputs, then what its subgraphs capture."""
    found = [value for value in node.inputs if value is not None]
    for subgraph in subgraphs(node):
        found.extend(captures(subgraph))
    return found


def needed_nodes(graph: ir.Graph, wanted: Iterable[ir.Value]) -> list[ir.Node]:
    """Return the nodes that compute `wanted`, in order."""
    live, nodes = set(wanted), []
    for node in reversed(graph):
        if not live.isdisjoint(node.outputs):
            live.update(operands(node))
            nodes.append(node)
    return nodes[::-1]


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Return whether `node` is one of these standard operators."""
    return node is not None and node.op_type in op_types and node.domain == ""


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def describe(node: ir.Node) -> str:
    """Return where a node is, for a message."""
    location = f" in graph '{node.graph.name}'" if node.graph is not None and node.graph.name else ""
    return f"node '{node.name}' ({operator_name(node)}){location}"


def prepend(graph: ir.Graph, nodes: Iterable[ir.Node]) -> None:
    if len(graph):
        graph.insert_before(graph[0], nodes)
    else:
        graph.extend(nodes)


def remove(node: ir.Node) -> None:
    """Take a node out of its graph, and out of the uses of all that it reads."""
    remove_all(node.graph, [node])


def remove_all(graph: ir.Graph | None, nodes: Sequence[ir.Node]) -> None:
    """Remove many nodes at once, since each call to onnx-ir's `remove` reads all the graph's outputs."""
    for node in nodes:
        for subgraph in subgraphs(node):
            remove_all(subgraph, list(subgraph))
        node.resize_inputs(0)
    if graph is not None:
        graph.remove(nodes)


def _unlink(node: ir.Node) -> None:
    node.resize_inputs(0)
    if node.graph is not None:
        node.graph.remove(node)


def prune(
    graph: ir.Graph, keep: Iterable[ir.Value] = (), must_run: Callable[[ir.Node], bool] = lambda _: False
) -> None:
    """Remove the nodes that no output and none of `keep` needs. onnx-ir's pass would remove side effects."""
    live, dead = {*graph.outputs, *keep}, []
    for node in reversed(graph):
        if any(output in live for output in node.outputs) or must_run(node):
            live.update(operands(node))
        else:
            dead.append(node)
    remove_all(graph, dead)


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Make every node that reads `old` read `new`, sharded as before."""
    for node, index in old.uses():
        replace_input(node, index, new)


def replace_input(node: ir.Node, index: int, new: ir.Value) -> None:
    old, placement = node.inputs[index], node.device_configurations
    node.replace_input_with(index, new)
    if old is not None and placement:
        node.device_configurations = renamed_placement(placement, {old: new})


def renamed_placement(placement: Placement, values: Mapping[ir.Value, ir.Value]) -> Placement:
    def renamed(spec: ir.ShardingSpec) -> ir.ShardingSpec:
        return replace(spec, value=values.get(spec.value, spec.value)) if spec.value else spec

    return tuple(
        replace(entry, sharding_specs=tuple(map(renamed, entry.sharding_specs))) for entry in placement
    )


def release_outputs(node: ir.Node) -> list[ir.Value]:
    """Detach a node's outputs, with their names and readers, so that another node can produce them."""
    outputs = list(node.outputs)
    readers = [(use, output) for output in outputs for use in output.uses()]
    placements = {use.node: use.node.device_configurations for use, _ in readers}
    # onnx-ir only lets go of outputs that nothing reads.
    for use, _ in readers:
        use.node.replace_input_with(use.idx, None)
    node.resize_outputs(0)
    for use, output in readers:
        use.node.replace_input_with(use.idx, output)
    for reader, placement in placements.items():
        reader.device_configurations = placement
    return outputs


def rewire(node: ir.Node, inputs: Sequence[ir.Value | None], outputs: Sequence[ir.Value]) -> ir.Node:
    """Replace `node` by a copy with other ports, and return that. `outputs` may hold its own."""
    placement = node.device_configurations
    release_outputs(node)
    successor = ir.Node(
        node.domain,
        node.op_type,
        inputs,
        node.attributes,
        overload=node.overload,
        outputs=outputs,
        name=node.name,
        doc_string=node.doc_string,
        metadata_props=node.metadata_props,
        device_configurations=placement,
    )
    node.append(successor)
    _unlink(node)
    return successor


class UnionFind(Generic[Item]):
    """Things in groups that can be merged. Each starts in a group of its own."""

    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        """Return the member that stands for the group of `item`."""
        path = []
        while item in self._parents:
            path.append(item)
            item = self._parents[item]
        self._parents.update(dict.fromkeys(path, item))
        return item

    def join(self, first: Item, second: Item) -> None:
        if (a := self.find(first)) is not (b := self.find(second)):
            self._parents[a] = b


class Names:
    """Hands out names that nothing in a model has, in any scope."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = {name for name in taken if name}
        self._last_suffix: dict[str, int] = {}

    @classmethod
    def of_values(cls, model: ir.Model) -> Names:
        return cls(value.name for graph in all_graphs(model) for value in defined(graph))

    @classmethod
    def of_nodes(cls, model: ir.Model) -> Names:
        return cls(node.name for node in all_nodes(model))

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._last_suffix[wanted] = self._last_suffix.get(wanted, 0) + 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._taken.add(name)
        return name
