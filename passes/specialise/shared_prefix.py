"""Computes the tokens with which all examples of a batch begin, such as a system turn, only once.

Precondition: on the way to the loss, tokens meet only in causal attention without a past. Equal beginnings
then have equal values in every layer. The graph itself finds how far each batch agrees.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.registry import Grads
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import END, INT64, Builder, Expr
from onnx_autodiff.compiler.graph.graphs import needed_nodes, operator_name, prepend
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.specialise.fixed_inputs import GROUPED_ATTENTION
from onnx_autodiff.passes.specialise.tokenwise import (
    places_of,
    run_packed,
    take_tokens,
    token_operands,
    with_rule,
    with_zeros,
)

_LAST_POSITIONS = 5
# The past, the positions, a bias and each example's number of queries.
_ABSENT = (3, 4, 9, 10, 16)


@dataclass(frozen=True)
class Body:
    tokenwise: Collection[ir.Node]
    attentions: Sequence[ir.Node]
    # The inputs that it starts from.
    roots: Sequence[ir.Value]


def find_body(live: Sequence[ir.Node], results: Sequence[ir.Value]) -> Body | None:
    """Return the nodes that compute `results` from the graph's inputs, if they meet the precondition."""
    wanted, tokenwise, attentions = dict.fromkeys(results), dict[ir.Node, None](), []
    for node in reversed(live):
        if not any(y in wanted for y in node.outputs):
            continue
        if _is_causal(node) and not any(y in wanted for y in node.outputs[1:]):
            attentions.append(node)
            wanted |= dict.fromkeys(x for x in node.inputs[:3] if x is not None)
        elif (tokens := token_operands(node)) is not None:
            tokenwise[node] = None
            wanted |= dict.fromkeys(tokens)
        else:
            return None
    roots = [x for x in wanted if x.producer() is None]
    is_one_batch = len({(facts_of(x).shape or ())[:2] for x in wanted}) == 1
    # Equal values of a float input could still have unequal gradients.
    are_ids = all(x.is_graph_input() and facts_of(x).rank == 2 and x.dtype == INT64 for x in roots)
    have_one_mask = len({node.inputs[_LAST_POSITIONS] for node in attentions}) == 1
    return Body(tokenwise, attentions, roots) if is_one_batch and are_ids and have_one_mask else None


def share_prefix(context: Context, body: Body) -> None:
    graph, op = context.model.graph, Builder(context, prefix="shared_prefix")
    last_positions = body.attentions[0].inputs[_LAST_POSITIONS]
    assert last_positions is not None
    # The mask may be read late in the file, and is now needed by the first layer.
    early = needed_nodes(graph, [last_positions])
    graph.remove(early)
    sharing = _Sharing(context, list(map(op.wrap, body.roots)), op.wrap(last_positions))
    prepend(graph, [*early, *op.release()])
    run_packed(op, body.tokenwise, body.roots[0], pack=sharing.pack, unpack=sharing.unpack)


class _Sharing:
    """Packed tokens are the shared prefix, and then the rest of each example."""

    def __init__(self, context: Context, ids: Sequence[Expr], last_positions: Expr) -> None:
        op, (batch, length) = last_positions.op, ids[0].shape
        position, example = op.arange(length).unsqueeze(0), op.arange(batch).unsqueeze(1)
        # Padding sees other keys than a token does.
        differs = is_padding = position > last_positions.cast(INT64).reshape([-1, 1])
        for x in ids:
            differs = differs | ~x.equals(x.slice(0, 0, 1))
        shared = op.CumSum(differs.cast(INT64).sum(0), 0).equals(0).cast(INT64).sum()
        is_own = (position >= shared) | example.equals(0)
        if context.options.feeding is not None and context.options.feeding.ignored_padding:
            is_own = is_own & ~is_padding
        self._context, self._shared = context, shared
        self._chosen, self._own_places = places_of(is_own.reshape([-1]), ids[0])
        self._places = op.where(position < shared, position, self._own_places)

    def pack(self, x: Expr) -> Expr:
        def rule(s: Site, g: Expr, flat: Expr, _: Expr, axis: int = 0) -> Grads:
            places = s.read(self._own_places.value)
            yield flat, with_zeros(g).take(places.reshape([-1])).shaped_as(flat)

        return with_rule(self._context, take_tokens(x, self._chosen), rule)

    def unpack(self, x: Expr) -> Expr:
        def rule(s: Site, g: Expr, flat: Expr, _: Expr, axis: int = 0) -> Grads:
            op, shared = s.op, s.read(self._shared.value).unsqueeze(0)
            prefix, rest = (
                op.Slice(g, [0], shared, [1]),
                op.Slice(s.read(self._chosen.value), shared, [END], [1]),
            )
            parts = [prefix.sum(0, keepdims=True), take_tokens(g, rest)]
            yield flat, with_zeros(op.concat(parts, 1)).shaped_as(flat)

        return with_rule(self._context, with_zeros(x).take(self._places), rule)


def _is_causal(node: ir.Node) -> bool:
    inputs = dict(enumerate(node.inputs))
    return (
        operator_name(node) == GROUPED_ATTENTION
        and node.attributes.get_int("causal", 1) == 1
        and all(inputs.get(index) is None for index in _ABSENT)
        # Its other operands, such as the rotary tables, must not tell one example from another.
        and all(x is None or x.is_initializer() for x in node.inputs[7:])
    )
