"""Adds a classification head to hidden units: pooling, then a linear layer, at the source's opset."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import END, FLOAT, Builder, Expr
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import Names, defined, nested
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.shapes.facts import Facts, declare
from onnx_autodiff.compiler.shapes.sizes import name_of, unknown
from onnx_autodiff.passes.base.storage import discard, new_weight
from onnx_autodiff.passes.head.outputs import OutputLayout, layout_of
from onnx_autodiff.training.lora import initial_values
from onnx_autodiff.training.losses.pooling import is_attention_mask, mask_inputs, pooled, pooling_weights

LOGITS = "logits"
# Starts the name of the product that pools with a weight of 1 for a single token.
ONE_TOKEN = "classifier/one_token"
_WEIGHT, _BIAS = "classifier.weight", "classifier.bias"


def added_weight_name(model: ir.Model) -> str:
    """Return the name that an added head's weight would get."""
    return Names.of_values(model).fresh(_WEIGHT)


def add_head(context: Context, hidden: ir.Value, classes: int, pool: str | None) -> list[ir.Value]:
    """Make `logits` the first output, and return the new weight and bias. The facts must be inferred."""
    graph, op = context.model.graph, Builder(context, prefix="classifier")
    x, layout = op.wrap(hidden), layout_of(hidden, context.model.functions)
    if layout is None or layout.width is None:
        raise AutodiffError(
            f"--new-head needs hidden units of the shape [batch, ..., units], and '{hidden.name}' is "
            f"{x.facts}. Declare its shape in the model, with a fixed number of units."
        )
    values = {
        _WEIGHT: initial_values("head", (classes, layout.width), layout.width),
        _BIAS: np.zeros(classes),
    }
    weights = [new_weight(context.names.fresh(name), entries, x.dtype) for name, entries in values.items()]
    logits = op.Gemm(_one_vector_each(x, layout, pool), *map(op.wrap, weights), transB=1).value
    graph.extend(op.release())
    for weight in weights:
        graph.register_initializer(weight)
    batch = (x.facts.shape or [unknown()])[0]
    graph.outputs.insert(0, declare(logits, Facts(x.dtype, (batch, classes))))
    _free_name(context, LOGITS)
    logits.name = LOGITS
    return weights


def _one_vector_each(x: Expr, layout: OutputLayout, pool: str | None) -> Expr:
    """[batch, units], from tokens, pixels, or a vector with spare axes."""
    op, name = x.op, x.value.name
    if layout.per_token:
        if "batch" in (name_of(x.facts.shape[1]) or "" if x.facts.shape else ""):
            raise AutodiffError(f"--new-head needs the batch first, and '{name}' is {x.facts}. Export it so.")
        tokens = x if layout.axis == 2 else op.Transpose(x, perm=[0, 2, 1])
        return _pooled_tokens(tokens, pool or "mean")
    if pool is not None and (layout.is_pooled or pool != "mean"):
        raise AutodiffError(
            f"--new-head pool={pool} needs [batch, tokens, units], and '{name}' is {x.facts}. Leave pool out."
        )
    if not layout.is_pooled:
        order = [0, layout.axis, *layout.positions]
        x = op.GlobalAveragePool(x if layout.axis == 1 else op.Transpose(x, perm=order))
    return op.Flatten(x, axis=1) if layout.positions else x


def _pooled_tokens(tokens: Expr, pool: str) -> Expr:
    op = tokens.op
    if (mask := _attention_mask(tokens)) is None:
        return pooled(tokens, None, pool)
    # float16 counts no further than 2,048. A product needs no copy of the tokens.
    weights = pooling_weights(mask.cast(ir.DataType.BOOL).cast(FLOAT), pool).cast(tokens.dtype)
    with op.serving("classifier" if pool == "mean" else ONE_TOKEN):
        return op.Flatten(op.Reshape(weights, [0, 1, -1]) @ tokens, axis=1)


def _attention_mask(tokens: Expr) -> Expr | None:
    """The entries of the mask that belong to `tokens`."""
    op, graph = tokens.op, tokens.op.context.model.graph
    if not (masks := mask_inputs(graph)):
        return None
    names, mask = [str(x.name) for x in graph.inputs], op.wrap(masks[0])
    # An encoder-decoder's attention_mask is about other tokens than it returns.
    is_known = len(masks) == 1 and is_attention_mask(masks[0]) and "decoder_input_ids" not in names
    if not is_known or mask.facts.rank not in (2, None):
        raise AutodiffError(
            f"--new-head cannot tell which tokens to pool from {quoted(x.name for x in masks)}. Export the "
            "model with one mask, an attention_mask of the shape [batch, tokens] that is 0 at padding."
        )
    if any("past" in name for name in names):  # The mask covers the cached tokens too.
        return op.Slice(mask, 0 - op.Shape(tokens).take([1]), [END], [1])
    return mask


def _free_name(context: Context, name: str) -> None:
    """An output of that name goes, with all that only it needs. An inner tensor is renamed."""
    top = context.model.graph
    for value in [x for graph in nested(top) for x in defined(graph) if x.name == name]:
        if value in top.inputs:
            raise AutodiffError(f"--new-head adds the output '{name}', which is an input's name. Rename it.")
        value.name = context.names.fresh(name)
        if value in top.outputs:
            top.outputs.remove(value)
            discard(value)
