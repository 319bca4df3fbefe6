"""Whole Jacobians, from one JVP for each entry of the inputs or one VJP for each entry of the outputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.activity import gradient_facts
from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.residuals import splice, stitch
from onnx_autodiff.compiler.autodiff.reverse import grow
from onnx_autodiff.compiler.build.expr import FLOAT, INT64, Builder, Dim, Expr, prod
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import needed_nodes, subgraphs
from onnx_autodiff.compiler.limits import MAX_MATRIX_ENTRIES
from onnx_autodiff.compiler.shapes.facts import Facts, facts_of
from onnx_autodiff.compiler.shapes.sizes import product, roughly
from onnx_autodiff.passes.base.named_axes import one_if
from onnx_autodiff.passes.base.results import Selection
from onnx_autodiff.passes.modes.directions import map_directions
from onnx_autodiff.passes.modes.tangents import push_forward

Blocks = dict[tuple[ir.Value, ir.Value], Expr]
# A derivative for each tensor, and those of `wrt` that pass through an estimate.
_Found = tuple[dict[ir.Value, Expr], set[ir.Value]]
TOO_LARGE = f"the result would pass the limit of {MAX_MATRIX_ENTRIES} entries"
_ADVICE = (
    "Choose fewer tensors with --wrt and --of, take products with --mode hvp, forward or reverse, "
    "or leave out the blocks between examples with --per-example."
)
# A loop that carries tangents computes its values again for each direction.
_REPEATED_WORK = 2


def require_small(name: str, rows: Sequence[ir.Value], columns: Sequence[ir.Value]) -> None:
    """Refuse a matrix that is too large, even if every dynamic size is 1."""
    for value in *rows, *columns:
        if (facts := facts_of(value)).shape is None or facts.containers:
            raise AutodiffError(
                f"A {name} needs tensors of a known rank, and '{value.name}' is {facts}. "
                "Declare its shape in the model, or use --mode forward or reverse."
            )
    least = [
        sum(roughly(product(n for n in facts_of(x).shape or () if isinstance(n, int))) for x in side)
        for side in (rows, columns)
    ]
    if least[0] * least[1] > MAX_MATRIX_ENTRIES:
        raise AutodiffError(
            f"The {name} would have at least {least[0]:,} x {least[1]:,} entries, and the limit is "
            f"{MAX_MATRIX_ENTRIES:,}. {_ADVICE}"
        )


def jacobians(context: Context, selection: Selection) -> tuple[Blocks, set[ir.Value]]:
    """Return the block for each of `of` and `wrt`, and those of `wrt` that pass through an estimate."""
    graph, of, wrt = context.model.graph, selection.of, selection.wrt
    is_forward = _prefers_forward(context, selection)
    index = Builder(context).placeholder("direction", Facts(INT64, ())).value
    found, estimated = (_push_forward if is_forward else _pull_back)(context, selection, index)
    op = Builder(context, graph, prefix="jacobian")
    moved, others = (wrt, of) if is_forward else (of, wrt)
    starts = _starts(op, moved)
    count = _within_limit(op, starts[-1], _starts(op, others)[-1])
    stacks = map_directions(op, index, count, [found[x].value for x in others])
    blocks: Blocks = {}
    for (a, (start, end)), (b, stack) in itertools.product(
        zip(moved, itertools.pairwise(starts), strict=True), zip(others, stacks, strict=True)
    ):
        y, x = map(op.wrap, (b, a) if is_forward else (a, b))
        is_whole = len(moved) == 1 and op.size_of(stack.shape[0]) == op.size_of(end)
        rows = stack if is_whole else stack.slice(0, start, end)
        rows = rows.reshape([prod(x.shape), prod(y.shape)]).mT if is_forward else rows
        blocks[y.value, x.value] = rows.reshape([*y.shape, *x.shape])
    return blocks, estimated


def _prefers_forward(context: Context, selection: Selection) -> bool:
    active = selection.active(context)
    path = needed_nodes(context.model.graph, selection.of)
    nested = [
        node for node in path if context.transparent_bodies(node) and not active.isdisjoint(node.outputs)
    ]
    if any(context.effects.of_node(node) or not subgraphs(node) for node in nested):
        return False  # It must not run again.
    if context.options.gradient:
        return False  # A supplied gradient need not be linear.
    inputs, outputs = (
        sum(roughly(product(facts_of(x).shape or ())) for x in side) for side in (selection.wrt, selection.of)
    )
    return inputs * (_REPEATED_WORK if nested else 1) <= outputs


def _starts(op: Builder, tensors: Sequence[ir.Value]) -> list[Dim]:
    """Return where each tensor's entries start in one vector of them all, and then its length."""
    return list(itertools.accumulate((prod(op.wrap(x).shape) for x in tensors), initial=0))


def _unit_vectors(context: Context, index: ir.Value, tensors: Sequence[ir.Value]) -> dict[ir.Value, Expr]:
    """Return the parts of the vector that is 1 at `index`, shaped like `tensors`."""
    op, units = Builder(context, context.model.graph, prefix="direction"), {}
    for x, (start, end) in zip(tensors, itertools.pairwise(_starts(op, tensors)), strict=True):
        numbers = op.arange(end, start).reshape(op.wrap(x).shape)
        units[x] = numbers.equals(op.wrap(index)).cast(gradient_facts(x).dtype or FLOAT)
    return units


def _push_forward(context: Context, selection: Selection, index: ir.Value) -> _Found:
    return push_forward(context, selection, _unit_vectors(context, index, selection.wrt), apart=True)


def _pull_back(context: Context, selection: Selection, index: ir.Value) -> _Found:
    graph, seeds = context.model.graph, _unit_vectors(context, index, selection.of)
    backward = grow(context, graph, selection.wrt, selection.of, stopped=set(selection.stopped))
    stitch(context, backward, "add-fwd-outputs", shape_suffices=lambda _: False)
    op = Builder(context, graph)
    ports = {port: op.wrap(value) for value, port in backward.values.items()}
    ports |= dict(zip(backward.seeds, seeds.values(), strict=True))
    return splice(op, backward, ports), backward.approximate.intersection(selection.wrt)


def _within_limit(op: Builder, count: Dim, others: Dim) -> Dim:
    """Return `count`, behind a test of the dynamic sizes that fails before any direction runs."""
    entries = count * others
    if isinstance(entries, int):
        return count
    failure = f"{TOO_LARGE}, so use hvp or --per-example"
    return count * one_if(op, (entries <= MAX_MATRIX_ENTRIES).reshape([1]), failure).cast(INT64)
