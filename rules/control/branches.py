"""If. Its gradient is an If on the same condition."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.analysis.folding import folded
from onnx_autodiff.compiler.autodiff.activity import BodyActivity
from onnx_autodiff.compiler.autodiff.registry import Grads, decomposition, vjp
from onnx_autodiff.compiler.autodiff.residuals import splice, stitch
from onnx_autodiff.compiler.autodiff.reverse import grow
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import INT64, Builder, Dim, Expr
from onnx_autodiff.compiler.errors import Unsupported
from onnx_autodiff.compiler.graph.graphs import operands, subgraphs
from onnx_autodiff.compiler.shapes.facts import Facts, common, facts_of
from onnx_autodiff.rules.control.subgraphs import connect, editing, output_index, tasks


@decomposition("If")
def decided(
    op: Builder, node: ir.Node, condition: Expr, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> list[Expr | None] | None:
    """Inline the branch that a constant condition takes. The other may not even fit the shapes.

    onnxruntime would inline it too, but inside a body it then loses the values that were saved.
    """
    taken = folded(condition.value, op.context.model) if condition.constant is None else condition.constant
    return None if taken is None else op.inline(then_branch if taken.all() else else_branch, {})


@vjp("If", multi_output=True)
def conditional(s: Site, gs: Sequence[Expr | None], condition: Expr, **branches: ir.Graph) -> Grads:
    (then, otherwise), seeds = tasks(s, gs)
    captured = list(dict.fromkeys([*then.wrt, *otherwise.wrt]))

    def backward_branch(task: BodyActivity) -> list[Expr]:
        backward = grow(s.context, task.body.graph, captured, task.of)
        stitch(s.context, backward)
        connections = connect(s, backward, functools.partial(_fetch, s, task.body.graph))
        connections |= {
            port: seeds[x.outer] for port, x in zip(backward.seeds, task.body.outputs, strict=True)
        }
        return list(splice(s.op, backward, connections).values())

    results = control_flow.branch(
        s.op, condition, lambda: backward_branch(then), lambda: backward_branch(otherwise)
    )
    yield from zip(map(s.read, captured), results, strict=True)


def _fetch(s: Site, branch: ir.Graph, value: ir.Value) -> Expr:
    if value.graph is not branch:
        return s.read(value)
    if (index := output_index(s.context, branch, value)) is not None:
        return s.output(index, Facts(facts_of(value).dtype, containers=facts_of(value).containers))
    alternatives = []
    for graph in subgraphs(s.node):
        op = editing(s.context, graph)
        result = op.wrap(value) if graph is branch else _placeholder(op, s.node, op.wrap(value))
        control_flow.add_output(op, result)
        alternatives.append(result.facts.without_data())
    return s.saved(len(branch.outputs) - 1, value, common(alternatives))


def _placeholder(op: Builder, node: ir.Node, like: Expr) -> Expr:
    """Return what the other branch returns for a saved value. Nothing reads it."""
    if like.facts.containers == ("sequence",):
        return op.SequenceEmpty(dtype=like.dtype)
    if like.facts.containers:
        raise Unsupported(f"the optional '{like.value.name}' cannot be saved; --recompute it")
    is_shape = op.context.quirks.branches_must_agree_on_ranks and like.dtype == INT64 and like.facts.rank == 1
    shape: Sequence[Dim] | None = like.facts.static_shape if is_shape else None
    if op.graph.meta["repeated"]:
        # A loop can only stack what has one shape, whichever branch is taken.
        for value in operands(node):
            op.offer_sizes(op.wrap(value))
        shape = op.offered_shape(like.facts)
    return op.full([0] * (like.facts.rank or 0) if shape is None else shape, 0, like.dtype)
