"""The rematerialisation schedule: barriers that keep recomputed nodes from running early or being merged."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.reverse import Backward
from onnx_autodiff.compiler.build.barriers import can_be_waited_for, token, wait_for
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.graph.graphs import UnionFind, is_op, operands, prepend, redirect


def schedule_rematerialisation(context: Context, backward: Backward, clones: Sequence[ir.Node]) -> None:
    """Put each connected segment of `clones` before its first reader, behind a barrier.

    It waits for all that was computed since the segment before it, weight gradients included, because only
    then are the values of that segment released.
    """
    _share_with_rules(backward, clones)
    nodes = list(backward.graph)
    first_read: dict[ir.Value, int] = {}
    last_read: dict[ir.Value, int] = {}
    for index, node in enumerate(nodes):
        for value in operands(node):
            first_read.setdefault(value, index)
            last_read[value] = index
    kept = {port for value, port in backward.values.items() if not value.is_initializer()}
    op = Builder(context, prefix=f"{backward.forward.name}/wait")
    done, until = 0, None
    for start, segment in sorted(_segments(clones, first_read).items()):
        produced = (value for node in nodes[done:start] for value in node.outputs)
        still_needed = [value for value in produced if last_read.get(value, start) >= start]
        waited = list(filter(can_be_waited_for, still_needed or backward.seeds))
        done, until = start, token(op, waited) if waited else until
        if until is not None:
            _add_barriers(op, segment, kept, until)
        nodes[start].prepend([*op.release(), *segment])
    prepend(backward.graph, [node for node in clones if is_op(node, "Constant")])


def _share_with_rules(backward: Backward, clones: Sequence[ir.Node]) -> None:
    """Let a rule use the clone of what it computes itself, such as the Sigmoid in a SiLU.

    onnxruntime would merge the rule's node with the forward one, and so save its result after all.
    """
    plain = {(x.op_identifier(), *x.inputs): x for x in clones if not x.attributes and len(x.outputs) == 1}
    gradients = set(backward.gradients.values())
    for node in backward.graph:
        clone = plain.get((node.op_identifier(), *node.inputs))
        if clone and not node.attributes and len(node.outputs) == 1 and node.outputs[0] not in gradients:
            redirect(node.outputs[0], clone.outputs[0])
            backward.graph.remove(node, safe=True)


def _segments(clones: Sequence[ir.Node], first_read: Mapping[ir.Value, int]) -> dict[int, list[ir.Node]]:
    """Return the connected groups of nodes, by the position of their first reader."""
    working = dict.fromkeys(node for node in clones if not is_op(node, "Constant"))
    groups = UnionFind[ir.Node]()
    for node in working:
        for value in operands(node):
            if (producer := value.producer()) is not None and producer in working:
                groups.join(node, producer)
    starts: dict[ir.Node, list[int]] = defaultdict(list)
    for node in working:
        starts[groups.find(node)] += [first_read[value] for value in node.outputs if value in first_read]
    first = {group: min(positions, default=0) for group, positions in starts.items()}
    segments = defaultdict(list)
    for node in working:
        segments[first[groups.find(node)]].append(node)
    return segments


def _add_barriers(op: Builder, segment: Sequence[ir.Node], kept: Collection[ir.Value], until: Expr) -> None:
    """Put a barrier on one input of each node that has none upstream. Weights stay prepacked."""
    waiting: set[ir.Value] = set()
    for node in segment:
        if waiting.isdisjoint(operands(node)):
            inputs = [
                i for i, x in enumerate(node.inputs) if x is not None and x in kept and can_be_waited_for(x)
            ]
            if not inputs:
                continue
            wait_for(op, node, inputs[0], until)
        waiting.update(node.outputs)
