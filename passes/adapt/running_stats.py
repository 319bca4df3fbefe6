"""Makes the running statistics of BatchNormalization state that carries over between steps."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import Builder, Expr, prod
from onnx_autodiff.compiler.build.replace import substitute
from onnx_autodiff.compiler.errors import AutodiffError, Unsupported
from onnx_autodiff.compiler.graph.graphs import describe, is_op, operands
from onnx_autodiff.compiler.graph.op_sets import source_through
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.adapt.norm_layers import Norm, Use, layers_of, norms_of
from onnx_autodiff.passes.adapt.tying import tie_and_untie
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.base.inlining import inline_call
from onnx_autodiff.passes.base.results import Selection
from onnx_autodiff.passes.base.storage import discard
from onnx_autodiff.passes.normalise.normal_form import constant_to_initializer, gather_weights
from onnx_autodiff.passes.weights.roles import reads_only_shape

_WAY_OUT = "Use --batch-norm frozen."
_ONE_VALUE = (
    "BatchNormalization sees one value for each channel, so in training mode its output is its bias. "
    "Use --batch-norm frozen, or export the model for larger batches"
)


def _is_carried(options: Options, norm: Norm) -> bool:
    mode = options.batch_norm
    return mode == "train" or (mode is None and options.optimizer is not None and norm.is_training)


def separate_statistics(model: ir.Model, options: Options) -> dict[str, str]:
    """Give each layer that carries statistics its own. Return each new name, with its original's."""
    if not any(_is_carried(options, norm) for norm in norms_of(model)):
        return {}
    _gather(model)
    return _split(model, _has_towers_apart(options.resumed_state, model))


def _gather(model: ir.Model) -> None:
    outside_functions = set(model.graph.all_nodes())
    for node in dict.fromkeys(x.producer() for norm in norms_of(model) for x in norm.statistics):
        if node is not None and node in outside_functions and is_op(node, "Constant"):
            constant_to_initializer(node)
    gather_weights(model)


def _shared(model: ir.Model) -> list[str]:
    statistics = dict.fromkeys(x for norm in norms_of(model) for x in norm.statistics if x.is_initializer())
    return [x.name or "" for x in statistics if sum(not reads_only_shape(*use) for use in x.uses()) > 1]


def _split(model: ir.Model, towers_apart: bool) -> dict[str, str]:
    """Undo the merging of equal statistics. Returns each new tensor's name, with that of its original."""
    followers = {} if towers_apart or not _shared(model) else _followers(model)
    # Only a layer's first run takes part, and the others then read what that one does.
    for node, index in followers:
        read = node.inputs[index]
        node.replace_input_with(index, None)
        discard(read)
    untied: dict[str, str] = {}
    while shared := _shared(model):
        untied |= tie_and_untie(model, untie=shared).untied
    for (node, index), (first, position) in followers.items():
        node.replace_input_with(index, first.inputs[position])
    return untied


def _followers(model: ir.Model) -> dict[Use, Use]:
    """Where a later run of a layer reads a parameter, and where its first run does."""

    def parameter(use: Use) -> ir.Value | None:
        value = use[0].inputs[use[1]]
        return value and source_through(value)

    layers = layers_of(model)
    leading = {use for first, *_ in layers for use in first.uses}
    return {
        use: model_use
        for first, *later in layers
        for norm in later
        for use, model_use in zip(norm.uses, first.uses, strict=True)
        if use not in leading and parameter(use) is parameter(model_use)
    }


def _has_towers_apart(state: Collection[str], model: ir.Model) -> bool:
    """Whether `state` comes from release 0.1.0, which gave every run of a layer its own statistics."""
    if not (state and _shared(model) and _followers(model)):
        return False
    apart, together = (_split(model.clone(), choice).keys() for choice in (True, False))
    return any(name in state for name in apart - together)


def separate_as_in(state: Collection[str], model: ir.Model) -> None:
    """Split the statistics as the training model that `state` comes from did."""
    _gather(model)
    if not _shared(model):
        return
    trial, towers_apart = model.clone(), _has_towers_apart(state, model)
    is_named = any(name in state for name in _split(trial, towers_apart))
    if is_named or any(all(x.name in state for x in norm.statistics) for norm in norms_of(trial)):
        _split(model, towers_apart)


def _lift(context: Context) -> None:
    """Bring the nodes whose statistics are carried out of their functions."""
    model = context.model
    while inner := [norm for norm in norms_of(model) if norm.within and _is_carried(context.options, norm)]:
        outermost = inner[0].within[0]
        if outermost.op_identifier() not in model.functions:
            raise AutodiffError(
                f"Cannot carry the running statistics of {describe(inner[0].node)}: it is inside "
                f"{describe(outermost)}, which may run it any number of times. {_WAY_OUT}"
            )
        inline_call(context, outermost, "carry running statistics")


def carry_statistics(context: Context) -> dict[ir.Value, ir.Value]:
    """Make the running statistics inputs. Return each with its next value."""
    graph = context.model.graph
    _lift(context)
    state: dict[ir.Value, ir.Value] = {}
    owners: dict[ir.Value, list[ir.Value]] = {}
    for norm in [norm for norm in norms_of(context.model) if _is_carried(context.options, norm)]:
        norm.node.resize_outputs(3)
        for now, following in zip(norm.statistics, norm.node.outputs[1:], strict=True):
            _require_own(norm, now, owners.setdefault(now, norm.statistics))
            following.name = following.name or context.names.fresh(f"{now.name}/updated")
            state[now] = following  # A layer's last run has the last word.
    graph.inputs.extend([x for x in state if not x.is_graph_input()])
    return state


def spell_out_norms(context: Context, selection: Selection) -> None:
    """onnxruntime's kernel for training overwrites its inputs, even where no gradient passes through it."""
    carried = [norm for norm in norms_of(context.model) if _is_carried(context.options, norm)]
    latest: dict[ir.Value, ir.Value] = {}
    for norm in carried:
        # Each run of a layer goes on from the statistics that the one before it left.
        statistics, updated = norm.statistics, norm.node.outputs[1:]
        _spell_out(context, norm.node, [latest.get(x, x) for x in statistics])
        latest |= dict(zip(statistics, updated, strict=False))
    if carried:
        annotate(context, selection)


def _require_own(norm: Norm, statistic: ir.Value, of_its_layer: list[ir.Value]) -> None:
    is_computed = statistic.producer() is not None
    if is_computed or norm.statistics != of_its_layer or len(set(of_its_layer)) < 2:
        fault = "is computed, not stored" if is_computed else "serves another purpose too"
        raise AutodiffError(
            f"Cannot carry the running statistics of {describe(norm.node)}: '{statistic.name}' {fault}. "
            f"{_WAY_OUT}"
        )


def _spell_out(context: Context, node: ir.Node, statistics: list[ir.Value]) -> None:
    op = Builder(context, prefix=node.name or node.op_type)
    x, scale, bias, mean, variance = map(op.wrap, [*operands(node)[:3], *statistics])
    try:
        results = context.decompose(op, node, [x, scale, bias, mean, variance])
    except Unsupported as error:
        raise AutodiffError(f"Cannot train {describe(node)}: {error}.") from error
    assert results is not None
    y, next_mean, next_variance = results
    assert next_variance is not None
    substitute(op, node, [y, next_mean, _unless_single(node, x, next_variance, variance)])


def _unless_single(node: ir.Node, x: Expr, updated: Expr, variance: Expr) -> Expr:
    """One value for each channel has a variance of 0, which says nothing about the data."""
    sizes = [x.shape[0], *x.shape[2:]]
    if any(isinstance(size, int) and size > 1 for size in sizes):
        return updated
    if isinstance(count := prod(sizes), Expr):
        return x.op.where(count > 1, updated, variance)
    x.op.context.warn(_ONE_VALUE, node)
    return variance
