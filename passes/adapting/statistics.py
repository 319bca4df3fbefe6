"""Makes the running statistics of BatchNormalization state that carries over between steps."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_autodiff.compiler.builder import Builder
from onnx_autodiff.compiler.context import Context
from onnx_autodiff.compiler.errors import AutodiffError, Unsupported
from onnx_autodiff.compiler.graphs import describe, is_op, subgraphs
from onnx_autodiff.passes.adapting.tying import reshare
from onnx_autodiff.passes.annotate import annotate
from onnx_autodiff.passes.choosing.roles import reads_only_shape
from onnx_autodiff.passes.inlining import inline_call
from onnx_autodiff.passes.job import Job
from onnx_autodiff.passes.lower import substitute
from onnx_autodiff.passes.normalising.normalise import constant_to_initializer, gather_weights

_WAY_OUT = "Use --batch-norm frozen."


@dataclass(frozen=True)
class _Norm:
    """One BatchNormalization, as one chain of calls reaches it."""

    node: ir.Node
    # Its mean and variance, as the outermost graph that has them knows them.
    statistics: list[ir.Value]
    # The calls, branches and loops around it, outermost first.
    within: tuple[ir.Node, ...]

    @property
    def is_training(self) -> bool:
        # Before opset 14, the further outputs alone say so.
        mode = self.node.attributes.get("training_mode")
        return any(x.name for x in self.node.outputs[1:]) or (mode is not None and bool(mode.value))


def _norms(model: ir.Model) -> list[_Norm]:
    def visit(
        graph: ir.Graph, given: Mapping[ir.Value, ir.Value], within: tuple[ir.Node, ...]
    ) -> Iterator[_Norm]:
        for node in graph:
            if is_op(node, "BatchNormalization"):
                yield _Norm(node, [_origin(x, given) for x in node.inputs[3:] if x is not None], within)
            elif (function := model.functions.get(node.op_identifier())) is not None:
                pairs = zip(function.inputs, node.inputs, strict=False)
                yield from visit(
                    function.graph, {x: _origin(y, given) for x, y in pairs if y}, (*within, node)
                )
            for subgraph in subgraphs(node):
                yield from visit(subgraph, given, (*within, node))

    return list(visit(model.graph, {}, ()))


def _origin(value: ir.Value, given: Mapping[ir.Value, ir.Value]) -> ir.Value:
    while (node := value.producer()) is not None and is_op(node, "Identity") and node.inputs[0] is not None:
        value = node.inputs[0]
    return given.get(value, value)


def _is_carried(job: Job, norm: _Norm) -> bool:
    mode = job.options.batch_norm
    return mode == "train" or (mode is None and job.options.optimizer is not None and norm.is_training)


def separate_statistics(job: Job) -> None:
    """Where statistics are carried, make each an initializer of its own."""
    model = job.model
    if not any(_is_carried(job, norm) for norm in _norms(model)):
        return
    _gather(model)
    job.sharing.untied |= _split(model)


def _gather(model: ir.Model) -> None:
    outside_functions = set(model.graph.all_nodes())
    for node in dict.fromkeys(x.producer() for norm in _norms(model) for x in norm.statistics):
        if node is not None and node in outside_functions and is_op(node, "Constant"):
            constant_to_initializer(node)
    gather_weights(model)


def _shared(model: ir.Model) -> list[str]:
    statistics = dict.fromkeys(x for norm in _norms(model) for x in norm.statistics if x.is_initializer())
    return [x.name or "" for x in statistics if sum(not reads_only_shape(*use) for use in x.uses()) > 1]


def _split(model: ir.Model) -> dict[str, str]:
    """Exporters merge equal tensors, as the statistics of a fresh model are."""
    untied: dict[str, str] = {}
    while shared := _shared(model):
        untied |= reshare(model, untie=shared).untied
    return untied


def separate_as_in(state: Collection[str], model: ir.Model) -> None:
    """Split the statistics if the training model that `state` comes from did."""
    _gather(model)
    if not _shared(model):
        return
    trial = model.clone()
    is_named = any(name in state for name in _split(trial))
    if is_named or any(all(x.name in state for x in norm.statistics) for norm in _norms(trial)):
        _split(model)


def _lift(job: Job) -> None:
    """Bring the nodes whose statistics are carried out of their functions."""
    model = job.model
    while inner := [norm for norm in _norms(model) if norm.within and _is_carried(job, norm)]:
        outermost = inner[0].within[0]
        if outermost.op_identifier() not in model.functions:
            raise AutodiffError(
                f"Cannot carry the running statistics of {describe(inner[0].node)}: it is inside "
                f"{describe(outermost)}, which may run it any number of times. {_WAY_OUT}"
            )
        inline_call(job.context, outermost, "carry running statistics")


def carry_statistics(job: Job) -> None:
    graph = job.model.graph
    _lift(job)
    norms = [norm for norm in _norms(job.model) if _is_carried(job, norm)]
    for norm in norms:
        norm.node.resize_outputs(3)
        for now, following in zip(norm.statistics, norm.node.outputs[1:], strict=True):
            _require_own(job, norm.node, now)
            following.name = following.name or job.context.names.fresh(f"{now.name}/updated")
            job.state[now] = following
            job.statistics.append(now)
    graph.inputs.extend([x for x in job.state if not x.is_graph_input()])


def spell_out_norms(job: Job) -> None:
    """onnxruntime's kernel for training overwrites its inputs, even where no gradient passes through it."""
    carried = [norm for norm in _norms(job.model) if _is_carried(job, norm)]
    for norm in carried:
        _spell_out(job.context, norm.node)
    if carried:
        annotate(job)


def _require_own(job: Job, node: ir.Node, statistic: ir.Value) -> None:
    if statistic.producer() is not None or statistic in job.state:
        fault = "serves another one too" if statistic in job.state else "is computed, not stored"
        raise AutodiffError(
            f"Cannot carry the running statistics of {describe(node)}: '{statistic.name}' {fault}. {_WAY_OUT}"
        )


def _spell_out(context: Context, node: ir.Node) -> None:
    op = Builder(context, prefix=node.name or node.op_type)
    try:
        results = context.decompose(op, node, [None if x is None else op.wrap(x) for x in node.inputs])
    except Unsupported as error:
        raise AutodiffError(f"Cannot train {describe(node)}: {error}.") from error
    assert results is not None
    substitute(op, node, results)
