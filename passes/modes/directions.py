"""Runs the part of a graph that depends on a direction's number once for each, and the rest just once."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph.graphs import defined, needed_nodes, redirect, remove_all
from onnx_autodiff.compiler.graph.ports import MAP
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of
from onnx_autodiff.compiler.shapes.sizes import product, roughly, unknown
from onnx_autodiff.passes.modes.batching import Batch
from onnx_autodiff.passes.modes.shapes import SizeReader, dependents

# The entries of the largest tensor in a chunk of directions. With more, its neighbours leave the cache.
_CHUNK_ENTRIES = 2**17


def map_directions(op: Builder, index: ir.Value, count: Dim, results: Sequence[ir.Value]) -> list[Expr]:
    """Return `results` for each `index` below `count`, stacked. More rows may follow those."""
    graph = op.graph
    varying = dependents(op.context, graph, [index])
    nodes = list(filter(set(varying).__contains__, needed_nodes(graph, results)))
    remove_all(graph, list(set(varying).difference(nodes)))
    graph.remove(nodes)
    with contextlib.suppress(Unsupported):
        stacks = _in_chunks(op, index, count, nodes, results)
        remove_all(None, nodes)
        return stacks

    def step(_: list[Expr], slices: list[Expr]) -> control_flow.Step:
        redirect(index, slices[0].value)
        op.graph.extend(nodes)
        return [], [slices[0] if y is index else op.wrap(y) for y in results]

    # A Scan cannot run zero times.
    return scan_slices(op, [op.arange(op.maximum(count, 1))], step)


def scan_slices(
    op: Builder, scanned: Sequence[Expr], step: control_flow.ScanStep, axes: Sequence[int] = ()
) -> list[Expr]:
    """Emit a Scan whose iterations are independent, and return its stacks."""
    _, stacks = control_flow.scan(op, [], scanned, step, inputs=[(axis, 0) for axis in axes])
    scan = stacks[0].value.producer()
    assert scan is not None
    scan.meta[MAP] = True
    return stacks


def _in_chunks(
    op: Builder, index: ir.Value, count: Dim, nodes: Sequence[ir.Node], results: Sequence[ir.Value]
) -> list[Expr]:
    shapes = [facts_of(y).shape or () for node in nodes for y in node.outputs]
    largest = max(map(product, shapes), key=roughly, default=1)
    if 2 * roughly(largest) > _CHUNK_ENTRIES:
        raise Unsupported("one direction is work enough")
    # A trial, since a rule may refuse when others have already emitted their nodes.
    trial = Builder(op.context)
    numbers = trial.placeholder("directions", Facts(INT64, (unknown(),)))
    try:
        Batch(trial, numbers.shape[0], {index: numbers}).run(nodes, results)
    finally:
        remove_all(trial.graph, list(trial.graph))

    reader = SizeReader(op, defined(op.graph))
    width = reader.read(largest) if reader.knows(largest) else roughly(largest)
    count, most = op.maximum(count, 1), op.maximum(_CHUNK_ENTRIES // op.maximum(width, 1), 1)
    chunks = (count + most - 1) // most
    size = (count + chunks - 1) // chunks
    if chunks == 1:
        return Batch(op, size, {index: op.arange(size)}).run(nodes, results)

    def step(_: list[Expr], slices: list[Expr]) -> control_flow.Step:
        return [], Batch(op, size, {index: slices[0]}).run(nodes, results)

    stacks = scan_slices(op, [op.arange(chunks * size).reshape([chunks, size])], step)
    return [x.reshape([chunks * size, *op.wrap(x.value).shape[2:]]) for x in stacks]
