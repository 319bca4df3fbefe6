"""Activation checkpointing (rematerialisation) under a memory budget: which residuals to recompute."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.graph.graphs import UnionFind, is_op, operands
from onnx_autodiff.compiler.graph.op_sets import VIEWS
from onnx_autodiff.compiler.graph.ports import bodies
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.compiler.shapes.sizes import dynamic_part, product, roughly

# A pass over one entry takes about as long as this many multiply-adds in a matrix product.
_PRODUCTS_A_PASS = 16
_PASSES_IN_A_SUBGRAPH = 100


def choose_recomputed(
    context: Context, saved: Sequence[ir.Value], active: Collection[ir.Value]
) -> set[ir.Value]:
    """Return the values to recompute: those of `saved` that are evicted, and all on the way to them.

    A greedy knapsack. The budget holds apart for tensors that grow alike with the dynamic sizes, such as
    with batch x length or with batch x length x length, and therefore holds at every size.
    """
    fraction = context.options.memory_budget or 0
    excess: dict[Hashable, float] = defaultdict(float)
    for value in saved:
        excess[_growth(value)] += (1 - fraction) * _bytes(value)
    plan = _Plan(context, saved, active)
    queue = [(0.0, index) for index, value in enumerate(saved) if plan.can_recompute(value)]
    while queue:
        _, index = heapq.heappop(queue)
        value = saved[index]
        if excess[_growth(value)] > 0:
            # Prices change as neighbours are evicted, so each is checked again when it comes up.
            if (price := plan.price(value)) > (queue[0][0] if queue else math.inf):
                heapq.heappush(queue, (price, index))
            else:
                plan.evict(value)
                excess[_growth(value)] -= _bytes(value)
    stuck = [x for x in saved if excess[_growth(x)] > 0 and x in plan.kept and not plan.can_recompute(x)]
    if sum(map(_bytes, plan.kept)) > fraction * sum(map(_bytes, saved)):
        for value in stuck:
            context.warn(
                "--memory-budget is exceeded by values that are random or precede every gradient", value
            )
    return {value for node in plan.nodes for value in node.outputs if value not in plan.kept}


class _Plan:
    def __init__(self, context: Context, saved: Sequence[ir.Value], active: Collection[ir.Value]) -> None:
        self._context, self._active = context, active
        self.kept = set(saved)
        self.nodes: set[ir.Node] = set()
        # Recomputed nodes that depend on each other form a segment, whose values are all alive at once.
        self._segments = UnionFind[ir.Node]()
        self._segment_bytes: Counter[ir.Node] = Counter()
        self._readers: dict[ir.Value, list[ir.Node]] = defaultdict(list)

    def can_recompute(self, value: ir.Value) -> bool:
        """Return whether `value` may be evicted.

        Masks and the like stay, or they would join all segments into one.
        """
        node = value.producer()
        return (
            node is not None
            and value in self._active
            and not value.is_graph_output()
            and not self._context.overrides.get(value.name or "")
            and not self._context.effects.of_node(node)
        )

    def price(self, value: ir.Value) -> float:
        """Return the cost of evicting `value`: work times its segment's memory, each per byte freed."""
        nodes, segments = self._needs(value)
        freed = max(_bytes(value), 1)
        work = freed + 4 * sum(_passes(self._context, node) for node in nodes)
        return work / freed * (freed + sum(self._segment_bytes[segment] for segment in segments)) / freed

    def evict(self, value: ir.Value) -> None:
        nodes, segments = self._needs(value)
        total = _bytes(value) + sum(self._segment_bytes[segment] for segment in segments)
        first, *others = [*nodes, *segments]
        for other in others:
            self._segments.join(first, other)
        self._segment_bytes[self._segments.find(first)] = total
        for node in nodes:
            for operand in operands(node):
                self._readers[operand].append(node)
        self.nodes.update(nodes)
        self.kept.remove(value)

    def _needs(self, value: ir.Value) -> tuple[set[ir.Node], set[ir.Node]]:
        """Return the further nodes that recomputing `value` takes, and the segments that it would join."""
        nodes, segments = set[ir.Node](), set(map(self._segments.find, self._readers[value]))
        pending = [value]
        while pending:
            node = pending.pop().producer()
            if node is not None and node in self.nodes:
                segments.add(self._segments.find(node))
            elif node is not None and node not in nodes:
                nodes.add(node)
                pending += [x for x in operands(node) if x not in self.kept and self.can_recompute(x)]
        return nodes, segments


def _entries(value: ir.Value | None) -> int:
    return 0 if value is None else roughly(product(facts_of(value).shape or ()))


def _bytes(value: ir.Value) -> int:
    dtype = facts_of(value).dtype
    return math.ceil(_entries(value) * (dtype.itemsize if dtype and dtype != ir.DataType.STRING else 4))


def _growth(value: ir.Value) -> Hashable:
    return dynamic_part(product(facts_of(value).shape or ()))


def _passes(context: Context, node: ir.Node) -> float:
    """Return the time that a node takes, in entries of a pass over memory."""
    entries = sum(map(_entries, node.outputs))
    if is_op(node, "MatMul", "Gemm", "Conv", "ConvTranspose"):
        shape = facts_of(operands(node)[1]).shape or (1,)
        if is_op(node, "Conv", "ConvTranspose"):
            depth = product(shape[1:])
        else:
            depth = shape[-1] if len(shape) == 1 or node.attributes.get_int("transB") else shape[-2]
        return entries * (1 + roughly(depth) / _PRODUCTS_A_PASS)
    if bodies(node, context.model.functions):
        return entries * _PASSES_IN_A_SUBGRAPH
    return 0 if is_op(node, *VIEWS) else entries
