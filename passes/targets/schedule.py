"""Orders the work of a step so that memory is released early, and state can be updated in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.analysis import placement
from onnx_autodiff.compiler.build.barriers import can_be_waited_for, token, wait_for
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.graph.graphs import is_op, operands, prepend
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.results import TrainingModel

# Below this, a second buffer costs less than the nodes that would make one buffer safe.
_SMALLEST_IN_PLACE = 2**14
# These write each entry after they have read it, whichever input shares their buffer.
_ENTRYWISE = ("Add", "Max", "Mul", "ScatterElements", "Sub")


def allow_in_place(training: TrainingModel) -> TrainingModel:
    """Make each large update wait for all that read the old value, and list it in the manifest."""
    if training.options.tune != "cpu":  # The barriers would make a device wait for the host.
        return training
    graph = (training.update_model or training.model).graph
    ports = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    writers = {
        ports[name]: writer
        for name, output in training.manifest.state.items()
        if (writer := ports[output].producer()) is not None
        and is_op(writer, *_ENTRYWISE)
        and (facts_of(ports[name]).nbytes or 0) >= _SMALLEST_IN_PLACE
    }
    if not writers:
        return training
    readers = _readers(graph, writers)
    position = {node: index for index, node in enumerate(graph)}
    waits = _not_yet_ordered(graph, readers, writers)
    op, in_place = Builder(training.context, prefix="in_place"), []
    for state, writer in writers.items():
        results = [value for node in waits[state] for value in node.outputs if value.name]
        # onnxruntime inlines a call, and may then finish one of its results before it reads the state.
        if any(node.op_identifier() in training.model.functions for node in readers[state]):
            continue
        if all(map(can_be_waited_for, results)) and all(position[x] < position[writer] for x in waits[state]):
            if results:
                wait_for(op, writer, len(writer.inputs) - 1, token(op, results))
                _insert_before(writer, op.release(), graph)
            in_place.append(state.name or "")
    return replace(training, manifest=replace(training.manifest, in_place=in_place))


def _insert_before(writer: ir.Node, nodes: list[ir.Node], graph: ir.Graph) -> None:
    """Insert `nodes` before `writer`. Constants go first in the graph, as earlier writers may share them."""
    placement.accompany(nodes, writer)
    prepend(graph, [node for node in nodes if is_op(node, "Constant")])
    writer.prepend(node for node in nodes if not is_op(node, "Constant"))


def _readers(graph: ir.Graph, states: Collection[ir.Value]) -> dict[ir.Value, list[ir.Node]]:
    """Return the nodes after which each state is no longer read.

    What derives from one state and constants may be a view of it, or be fused into its reader.
    """
    origins = {state: state for state in states}
    constants = {x for x in graph.initializers.values() if not x.is_graph_input()}
    found: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in graph:
        read = [value for value in operands(node) if value not in constants]
        if not read or is_op(node, "Shape", "Size"):
            constants.update(node.outputs)
            continue
        sources = list(dict.fromkeys(origins.get(value) for value in read))
        is_passed_on = all(x.uses() and not x.is_graph_output() for x in node.outputs)
        if len(sources) == 1 and sources[0] is not None and is_passed_on:
            origins.update(dict.fromkeys(node.outputs, sources[0]))
        else:
            for state in filter(None, sources):
                found[state].append(node)
    return found


def _not_yet_ordered(
    graph: ir.Graph, readers: Mapping[ir.Value, list[ir.Node]], writers: Mapping[ir.Value, ir.Node]
) -> dict[ir.Value, list[ir.Node]]:
    """Return, for each state, the readers that its writer does not depend on already."""
    bits = {
        node: 1 << i for i, node in enumerate(dict.fromkeys(x for nodes in readers.values() for x in nodes))
    }
    before: dict[ir.Node | None, int] = {None: 0}
    for node in graph:
        before[node] = bits.get(node, 0)
        for value in operands(node):
            # onnxruntime folds a static shape, and the dependency with it.
            before[node] |= 0 if is_op(node, "Shape", "Size") else before[value.producer()]
    return {
        state: [x for x in readers[state] if not before[writer] & bits[x]]
        for state, writer in writers.items()
    }


def order_results(training: TrainingModel) -> None:
    """List the last node of each result in the reverse of the order in which they can finish.

    onnxruntime works depth first from the last such node in the file. So it now finishes each layer's
    gradients and update before it goes on, and does not hold every activation until the end.
    """
    if training.options.tune != "cpu":
        return
    for model in training.models:
        graph = model.graph
        ready: dict[ir.Node | None, int] = {None: 0}
        for index, node in enumerate(graph):
            is_update = node.meta.get("update", False)
            ready[node] = (
                max((ready[x.producer()] for x in operands(node)), default=0) if is_update else index
            )
        last = [node for node in graph if not any(value.uses() for value in node.outputs)]
        added = [node for node in last if training.context.is_generated(node)]
        graph.extend(sorted(last if added else (), key=lambda node: -ready[node]))
