"""Runs token-wise layers on a batch's real tokens alone. Attention gets them back with zeros as padding.

Precondition: padding changes no result, as a run of the model has shown, and the loss counts none.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.registry import Grads
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.graph.graphs import prepend
from onnx_autodiff.compiler.shapes.axes import nominal
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.specialise.tokenwise import (
    PRODUCTS,
    places_of,
    run_packed,
    take_tokens,
    token_operands,
    with_rule,
    with_zeros,
)


def find_padded(context: Context, live: Sequence[ir.Node]) -> list[ir.Node]:
    """Return the token-wise nodes that read padding, if there is a matrix product among them."""
    if (inputs := _ids_and_mask(context)) is None:
        return []
    tokens = _tokens_of(inputs[0])
    found = [x for x in live if _tokens_of(x.outputs[0]) == tokens and token_operands(x) is not None]
    return found if any(node.op_type in PRODUCTS for node in found) else []


def skip_padding(context: Context, nodes: Sequence[ir.Node]) -> None:
    op = Builder(context, prefix="unpadded")
    ids, mask = map(op.wrap, _ids_and_mask(context) or ())
    chosen, places = places_of(~mask.reshape([-1]).equals(0), ids)
    prepend(context.model.graph, op.release())

    def pack_rule(s: Site, g: Expr, flat: Expr, _: Expr, axis: int = 0) -> Grads:
        yield flat, with_zeros(g).take(s.read(places.value).reshape([-1])).shaped_as(flat)

    def unpack_rule(s: Site, g: Expr, rows: Expr, _: Expr, axis: int = 0) -> Grads:
        yield rows, with_zeros(take_tokens(g, s.read(chosen.value))).shaped_as(rows)

    run_packed(
        op,
        set(nodes),
        ids.value,
        pack=lambda x: with_rule(context, take_tokens(x, chosen), pack_rule),
        unpack=lambda x: with_rule(context, with_zeros(x).take(places), unpack_rule),
    )


def _ids_and_mask(context: Context) -> tuple[ir.Value, ir.Value] | None:
    feeding, ports = context.options.feeding, {x.name: x for x in context.model.graph.inputs}
    if feeding is None or not feeding.ignored_padding:
        return None
    return ports[feeding.tokens], ports[feeding.ignored_padding]


def _tokens_of(value: ir.Value) -> tuple[object, ...]:
    return tuple(map(nominal, (facts_of(value).shape or ())[:2]))
