"""Finds a model's BatchNormalization nodes, and tells which of them are one layer that runs several times.

Reading the same tensors does not show it: exporters merge equal ones, as those of fresh layers are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile

import onnx_ir as ir

from onnx_autodiff.compiler.graph.graphs import UnionFind, is_op, operands, subgraphs
from onnx_autodiff.compiler.graph.op_sets import source_through
from onnx_autodiff.passes.base.storage import values_of
from onnx_autodiff.passes.weights.aliases import is_generated, name_for_input

_DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"
Use = tuple[ir.Node, int]


@dataclass(frozen=True, eq=False)
class Norm:
    """One BatchNormalization, as one chain of calls reaches it."""

    node: ir.Node
    # Where the outermost graph that has them hands over its scale, bias, mean and variance.
    uses: list[Use]
    # The calls, branches and loops around it, outermost first.
    within: tuple[ir.Node, ...]

    @property
    def statistics(self) -> list[ir.Value]:
        return [source_through(x) for node, index in self.uses[2:] if (x := node.inputs[index]) is not None]

    @property
    def is_training(self) -> bool:
        # Before opset 14, the further outputs alone say so.
        mode = self.node.attributes.get("training_mode")
        return any(x.name for x in self.node.outputs[1:]) or (mode is not None and bool(mode.value))


def norms_of(model: ir.Model) -> list[Norm]:
    """Return the BatchNormalization nodes in the order in which they run."""

    def visit(graph: ir.Graph, given: Mapping[ir.Value, Use], within: tuple[ir.Node, ...]) -> Iterator[Norm]:
        def outermost(node: ir.Node, index: int) -> Use:
            value = node.inputs[index]
            return (node, index) if value is None else given.get(source_through(value), (node, index))

        for node in graph:
            if is_op(node, "BatchNormalization"):
                yield Norm(node, [outermost(node, index) for index in range(1, len(node.inputs))], within)
            elif (function := model.functions.get(node.op_identifier())) is not None:
                ports = enumerate(function.inputs[: len(node.inputs)])
                yield from visit(function.graph, {x: outermost(node, i) for i, x in ports}, (*within, node))
            for subgraph in subgraphs(node):
                yield from visit(subgraph, given, (*within, node))

    return list(visit(model.graph, {}, ()))


def layers_of(model: ir.Model) -> list[list[Norm]]:
    """Return the groups of norms that are one layer, as in the towers of a Siamese network."""
    norms, same = norms_of(model), UnionFind[Norm]()
    bearers: dict[Hashable, tuple[Norm, Hashable]] = {}
    for norm in norms:
        for sign, run in _signs(norm).items():
            first, first_run = bearers.setdefault(sign, (norm, run))
            if run != first_run:
                same.join(first, norm)
    layers: dict[Norm, list[Norm]] = defaultdict(list)
    for norm in norms:
        layers[same.find(norm)].append(norm)
    return list(layers.values())


def _is_unnamed(copy: ir.Node) -> bool:
    return is_generated(copy.outputs[0].name or "")


def _signs(norm: Norm) -> dict[Hashable, Hashable]:
    """The file's best evidence of which layer `norm` is, each piece with what marks this run of it.

    Norms are one layer if they have a sign in common, in different runs.
    """
    run = norm.within, norm.node.inputs[0]
    given = [node.inputs[index] for node, index in norm.uses]
    # TorchScript's exporter leaves an Identity for each parameter that it merged, under that one's name.
    named = [x and source_through(x, when=_is_unnamed) for x in given]
    stored = [x if x is not None and source_through(x).is_initializer() else None for x in named]
    if len(stored) != 4 or None in stored[2:]:
        return {}
    scale, bias, mean, variance = stored
    if (_uniform_value(mean), _uniform_value(variance)) != (0, 1):
        return {(mean, variance): run}
    is_learned = any(x is not None and _uniform_value(x) is None for x in (scale, bias))
    was_merged = mean in (scale, bias) or variance in (scale, bias)
    if is_learned or not was_merged:
        return {tuple(stored): run}
    # What is left is the node's module, and the kernel next to it, which towers share too.
    outer, module = (*norm.within, norm.node)[0], _module(norm.node)
    signs: dict[Hashable, Hashable] = {(*stored, *module): run} if module else {}
    for neighbours in _before, ir.Node.successors:
        if (found := _nearest_kernel(outer, neighbours)) is not None:
            kernel, reader, distance = found
            # One tower may go by two names, so only the part of the path beyond the kernel's counts.
            steps = zip(module, _module(reader), strict=False)
            shared = len(list(takewhile(lambda pair: pair[0] == pair[1], steps)))
            position = neighbours, distance, module[shared:], norm.within and norm.node
            return signs | {(*stored, kernel, *position): reader}
    return signs


def _module(node: ir.Node) -> tuple[str, ...]:
    """The path of the module that made `node`, which only the dynamo exporter records for every call."""
    name = name_for_input(node, 0) if _DYNAMO_SCOPES in node.metadata_props else None
    return tuple((name or "").split(".")[:-1])


def _uniform_value(parameter: ir.Value | None) -> float | None:
    assert parameter is not None
    values = values_of(source_through(parameter))
    return float(values.flat[0]) if values.size and (values == values.flat[0]).all() else None


def _before(node: ir.Node) -> Iterator[ir.Node]:
    return filter(None, (x.producer() for x in operands(node)))


def _nearest_kernel(
    start: ir.Node, neighbours: Callable[[ir.Node], Iterable[ir.Node]]
) -> tuple[ir.Value, ir.Node, int] | None:
    """The first weight of two axes or more on a breadth-first walk, its reader, and how far away that is."""
    level, seen, distance = [start], {start}, 0
    while level:
        for reader, value in ((node, source_through(x)) for node in level for x in operands(node)):
            tensor = value.const_value if value.is_initializer() else None
            if tensor is not None and tensor.dtype.is_floating_point() and len(tensor.shape) > 1:
                return value, reader, distance
        level = list(dict.fromkeys(x for node in level for x in neighbours(node) if x not in seen))
        seen.update(level)
        distance += 1
    return None
