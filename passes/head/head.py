"""Tells whether a model has a head, and gives it the new one of `--new-head`: in its place, or added."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.graph.graphs import describe, is_op, subgraphs
from onnx_autodiff.compiler.graph.op_sets import source_through
from onnx_autodiff.compiler.messages import quoted
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.base.storage import discard
from onnx_autodiff.passes.head.added_head import LOGITS, add_head, added_weight_name
from onnx_autodiff.passes.head.last_layer import LastLayer, inline_last_calls, last_layers, replace_layer
from onnx_autodiff.passes.head.outputs import (
    EMBEDDINGS,
    TOKEN_STATES,
    holds_hidden_units,
    holds_scores,
    layout_of,
    main_output,
)
from onnx_autodiff.passes.normalise.normal_form import gather_weights
from onnx_autodiff.training.settings import split_path


@dataclass(frozen=True)
class HeadKind:
    """What a model ends in."""

    # False where it gives hidden units.
    has_head: bool
    # The output with the scores or the hidden units. None where several could be meant.
    output: str | None = None
    # Its number of classes or units, if that is fixed.
    size: int | None = None
    # Whether it has a vector for each token, or one for each example. A map of pixels has neither.
    per_token: bool = False
    is_pooled: bool = False


def describe_head(model: ir.Model) -> HeadKind:
    """Return what `model` ends in. It is left as it is, and no weight is copied."""
    copy = model.clone()
    gather_weights(copy)
    context, functions = Context(copy, Options()), copy.functions
    with suppress(AutodiffError):  # Such a call is judged by its function's last nodes.
        inline_last_calls(context)
    context.inference.top()
    scores = _score_outputs(copy)
    output = main_output(scores or copy.graph.outputs, [LOGITS] if scores else EMBEDDINGS, functions)
    if output is None or (layout := layout_of(output, functions)) is None:
        return HeadKind(bool(scores), output.name if output else None, is_pooled=output is not None)
    return HeadKind(bool(scores), output.name, layout.width, layout.per_token, layout.is_pooled)


def attach_head(model: ir.Model, options: Options, state: Collection[str]) -> list[ir.Value]:
    """Return the weights of the head that `--new-head` asks for. `state` names any that were trained."""
    if options.new_head is None:
        return []
    gather_weights(model)
    context, classes, pool = Context(model, options), options.new_head, options.head_pool
    inline_last_calls(context)
    scores, layers = _score_outputs(model), last_layers(model, model.graph)
    heads = [x for x in layers if any(value in scores for value in x.tail.values)]
    if pool is None and (chosen := heads or [x for x in layers if _is_asked_for(x, context, state)]):
        return replace_layer(context, _only(chosen), classes)
    if pool is None and scores:
        raise _no_last_layer()
    context.inference.top()
    hidden = _before_head(context, heads, scores) if scores else _hidden_output(model)
    return add_head(context, hidden, classes, pool)


def _score_outputs(model: ir.Model) -> list[ir.Value]:
    functions = model.functions
    after_layers = {value for layer in last_layers(model, model.graph) for value in layer.tail.values}
    return [
        x
        for x in model.graph.outputs
        if (not holds_hidden_units(x, functions) if x in after_layers else holds_scores(x, functions))
    ]


def _is_asked_for(layer: LastLayer, context: Context, state: Collection[str]) -> bool:
    """Whether to replace a pooler or a projection: a flag names its result, or training replaced it."""
    if state:
        return added_weight_name(context.model) not in state
    patterns = list(_named_tensors(context.options))
    return any(fnmatch.fnmatchcase(x.name or "", pattern) for x in layer.tail.values for pattern in patterns)


def _named_tensors(options: Options) -> Iterator[str]:
    yield from options.of
    for text in options.loss:
        if (file := split_path(text)) is not None:
            yield from (str(x.name) for x in load_model(file[0]).model.graph.inputs)
        else:
            yield from map(str.strip, re.findall(r",\s*of\s*=([^,]*)", text))


def _only(layers: list[LastLayer]) -> LastLayer:
    if not layers:
        raise _no_last_layer()
    if len(layers) > 1:
        raise AutodiffError(
            f"--new-head needs one last linear layer, and the model has {len(layers)}:\n"
            + "".join(f"  {describe(x.layer.node)}\n" for x in layers)
            + "Export it with only the output that you train."
        )
    return layers[0]


def _no_last_layer() -> AutodiffError:
    return AutodiffError(
        "--new-head finds no last linear layer: a Gemm, a MatMul or a 1x1 Conv whose result reaches "
        "the outputs through nothing but activations, pooling and reshaping. Export the model with one."
    )


def _hidden_output(model: ir.Model) -> ir.Value:
    output = main_output(model.graph.outputs, [*TOKEN_STATES, *EMBEDDINGS], model.functions)
    if output is None:
        raise AutodiffError(
            f"--new-head needs one float output to add a head to, and the model has "
            f"{quoted(x.name for x in model.graph.outputs)}. Export it with only the output that you train."
        )
    return output


def _before_head(context: Context, heads: list[LastLayer], scores: list[ir.Value]) -> ir.Value:
    """The hidden states that a language model's or a tagger's head reads."""
    if not heads and is_op(scores[0].producer(), "If") and not scores[0].uses():
        return _cut_off_in_branches(context, scores[0])
    return _token_states(context.model, _only(heads))


def _token_states(model: ir.Model, head: LastLayer) -> ir.Value:
    operand = head.layer.operand
    # Some exporters fold the tokens into the batch for a Gemm.
    unfolded = source_through(operand, "Reshape")
    layout = layout_of(unfolded, model.functions)
    return unfolded if layout and layout.per_token and layout.width == head.layer.sizes[0] else operand


def _cut_off_in_branches(context: Context, output: ir.Value) -> ir.Value:
    """Make an If, as in a decoder with `use_cache_branch`, return hidden states in place of `output`."""
    model, node, index = context.model, output.producer(), output.index() or 0
    assert node is not None
    for branch in subgraphs(node):
        old = branch.outputs[index]
        head = _only([x for x in last_layers(model, branch) if old in x.tail.values])
        output.type = ir.TensorType(head.layer.route.dtype)
        states = ir.Value(name=context.names.fresh("hidden_states"), type=output.type)
        name = context.node_names.fresh("classifier/Identity")
        branch.append(ir.Node("", "Identity", [_token_states(model, head)], outputs=[states], name=name))
        branch.outputs[index] = states
        discard(old)
    model.graph.outputs.remove(output)
    output.name, output.shape = context.names.fresh("hidden_states"), None
    context.inference.top()
    return output
