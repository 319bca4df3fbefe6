"""Runs token-wise layers on a batch's real tokens alone. Attention gets them back with zeros as padding.

Precondition: padding changes no result, as a run of the model has shown, and the loss counts none. What
hides the padding, such as a mask's penalty, is never skipped.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.autodiff.registry import Grads
from onnx_autodiff.compiler.autodiff.site import Site
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, operands, prepend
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

_CONTRACTIONS = (*PRODUCTS, "Einsum", "Gemm", "MatMulInteger")
# They read the padding next to a text. That may change no result only until a bias of zeros is trained.
_NEIGHBOURING = ("AveragePool", "Conv", "GRU", "LSTM", "MaxPool", "RNN")


def find_padded(context: Context, live: Sequence[ir.Node]) -> list[ir.Node]:
    """Return the token-wise nodes that read padding, if there is a matrix product among them."""
    if (inputs := _ids_and_mask(context)) is None or any(is_op(x, *_NEIGHBOURING) for x in live):
        return []
    tokens = _tokens_of(inputs[0])
    masking = _masking_nodes(inputs, live)
    found = [x for x in live if _tokens_of(x.outputs[0]) == tokens and token_operands(x) is not None]
    found = [x for x in found if x not in masking]
    return found if any(node.op_type in PRODUCTS for node in found) else []


def _masking_nodes(inputs: Sequence[ir.Value], live: Sequence[ir.Node]) -> set[ir.Node]:
    """Return the nodes whose results may tell padding apart, so that zeros cannot stand in there.

    They derive from the ids or the mask, up to a lookup in a table or a matrix product.
    """
    telling, found = set(inputs), set()
    for node in live:
        read = operands(node)
        is_lookup = "Gather" in node.op_type and read[0] not in telling and facts_of(read[0]).rank == 2
        is_product = node.op_type in _CONTRACTIONS or node.op_type.endswith("Attention")
        if not (telling.isdisjoint(read) or is_lookup or is_product or is_op(node, "Shape")):
            telling.update(node.outputs)
            found.add(node)
    return found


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
