"""Chooses the tensors whose gradients are required and provided."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.graph.graphs import all_graphs, defined, describe, operator_name
from onnx_autodiff.compiler.graph.op_sets import source_through
from onnx_autodiff.compiler.shapes.facts import facts_of
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.base.results import Loss, Program, Selection
from onnx_autodiff.passes.weights.aliases import find_aliases
from onnx_autodiff.passes.weights.names import Matcher
from onnx_autodiff.passes.weights.trainable import Verdict, judge_weights


def select(program: Program, loss: Loss) -> Selection:
    """Return what `--wrt`, `--of`, `--freeze` and `--stop-gradient` select. Its weights become inputs."""
    context = program.context
    graph, options, aliases = context.model.graph, context.options, find_aliases(context.model)
    hidden = set(loss.tensors).difference(graph.inputs, graph.outputs)
    tensors = Matcher((x for x in defined(graph) if x not in hidden), aliases)
    _refuse_inner_names(context, tensors)
    stopped = tensors.match_all("--stop-gradient", options.stop_gradient)
    selection = replace(_wanted(program, loss, tensors, stopped), aliases=aliases)
    seeded = _floats(
        "--of", tensors.match_all("--of", [loss.name] if loss.name else options.of, set(graph.outputs))
    )
    selection = replace(selection, of=seeded or _default_seeds(context, selection))
    named = {x for name in options.wrt if tensors.is_exact(name) for x in tensors.match("", name)}
    selection = _reachable(context, selection, named)
    _warn_of_lost_stops(context, selection)
    _choose_overrides(context, aliases)
    _make_overridable(context, selection)
    return selection


def _wanted(program: Program, loss: Loss, tensors: Matcher, stopped: list[ir.Value]) -> Selection:
    """The tensors that the flags or the defaults ask for, whether or not a seed reaches them."""
    model, options, adapted = program.context.model, program.context.options, program.adapted
    weights = judge_weights(model) | dict.fromkeys(program.masters, Verdict(trained=True))
    trainable = [weight for weight, verdict in weights.items() if verdict.trained]
    inputs = [x for x in model.graph.inputs if _is_float_tensor(x) and not x.is_initializer()]
    inputs = [x for x in inputs if x not in loss.tensors]
    named = _floats("--wrt", tensors.match_all("--wrt", options.wrt, {*trainable, *inputs}))
    candidates = (
        [*named, *adapted.head, *adapted.adapters] if adapted.adapters else named or trainable or inputs
    )
    if not candidates:
        raise AutodiffError("The model has no trainable weight and no float input. Name a tensor with --wrt.")
    frozen = {x for pattern in options.freeze for x in tensors.match("--freeze", pattern)}
    frozen.update(x for x in stopped if x.producer() is None and not named)
    wanted = dict.fromkeys(value for value in candidates if value not in frozen)
    if not wanted:
        raise AutodiffError("Every tensor is frozen, so nothing is left to differentiate. Freeze less.")
    # A resumed run's --wrt comes from its checkpoint, and is not the user's.
    unnamed = "not trained in the checkpoint" if options.resumed_state else "not in --wrt"
    left_out, doubtful = {}, {}
    for weight, verdict in weights.items():
        if weight not in wanted:
            objection = None if verdict.trained else verdict.reason
            left_out[weight.name or ""] = "frozen" if weight in frozen else objection or unnamed
        elif verdict.reason and not (named or adapted.adapters):
            doubtful[weight.name or ""] = verdict.reason
    return Selection(list(wanted), [], stopped, left_out, doubtful)


def _is_float_tensor(value: ir.Value) -> bool:
    facts = facts_of(value)
    return facts.dtype is not None and facts.dtype.is_floating_point() and not facts.containers


def _floats(flag: str, values: list[ir.Value]) -> list[ir.Value]:
    for value in values:
        dtype = facts_of(value).dtype
        if dtype is None or not dtype.is_floating_point():
            kind = "of unknown type" if dtype is None else dtype.name.lower()
            raise AutodiffError(f"{flag} '{value.name}' is {kind}, and only float tensors have gradients.")
    return values


def float_outputs(graph: ir.Graph) -> list[ir.Value]:
    results = dict.fromkeys(map(_unzipped, graph.outputs))
    return [x for x in results if (dtype := facts_of(x).dtype) is not None and dtype.is_floating_point()]


def _default_seeds(context: Context, selection: Selection) -> list[ir.Value]:
    graph = context.model.graph
    outputs = float_outputs(graph)
    if not outputs:
        raise AutodiffError("The model has no float output to seed. Name a float tensor inside it with --of.")
    varied = context.activity.varied(graph, selection.wrt, set(selection.stopped))
    dependent = [value for value in outputs if value in varied] or outputs
    return list(filter(_is_float_tensor, dependent)) or dependent


def _unzipped(output: ir.Value) -> ir.Value:
    """A map cannot be seeded, but the probabilities that a classifier puts into it can."""
    node = source_through(output).producer()
    is_zipped = node is not None and operator_name(node) == "ai.onnx.ml::ZipMap"
    return (node.inputs[0] if node is not None and is_zipped else None) or output


def _reachable(context: Context, selection: Selection, named: Collection[ir.Value]) -> Selection:
    wanted = selection.wrt
    useful = context.activity.useful(context.model.graph, selection.of, set(selection.stopped))
    blocked = {value: _obstacle(context, selection, value) for value in wanted if value not in useful}
    if context.options.allow_unused:
        for value, reason in blocked.items():
            context.warn(f"The gradient of '{value.name}' is zero: {reason}")
        return selection
    fatal = list(blocked) if len(blocked) == len(wanted) else [value for value in blocked if value in named]
    if fatal:
        raise AutodiffError(
            "No gradient reaches:\n"
            + "".join(f"  '{value.name}': {blocked[value]}\n" for value in fatal)
            + "Seed another tensor with --of, or take zeros with --allow-unused."
        )
    for value in blocked:
        context.warn("Left out, because no gradient reaches them", about=value)
    unreached = {value.name or "": f"no gradient reaches it: {reason}" for value, reason in blocked.items()}
    return replace(
        selection,
        wrt=[value for value in wanted if value not in blocked],
        left_out={**selection.left_out, **unreached},
        doubtful={name: doubt for name, doubt in selection.doubtful.items() if name not in unreached},
    )


def _obstacle(context: Context, selection: Selection, start: ir.Value) -> str:
    """Why no seed reaches `start`: where a path from it ends."""
    top, stopped, value = context.model.graph, set(selection.stopped), start
    # A Shape or a comparison beside the path is not to blame, so go on while any reader does.
    while onward := [
        output
        for node in value.consumers()
        if node.graph is top
        for output, read in context.activity.sources(node).items()
        if value in read
    ]:
        if cut := next((output for output in onward if output in stopped), None):
            return f"--stop-gradient cuts it off at '{cut.name}'"
        value = next((output for output in reversed(onward) if output.uses()), onward[-1])
    if value.uses():
        return f"no gradient passes from it through {describe(value.consumers()[-1])}"
    return "no seeded tensor depends on it" if start.uses() else "nothing uses it"


def _warn_of_lost_stops(context: Context, selection: Selection) -> None:
    """jax2onnx writes `stop_gradient` as an Identity, of which only its output's name tells."""
    if context.model.producer_name != "jax2onnx":
        return
    active = selection.active(context).difference(selection.stopped)
    for value in defined(context.model.graph):
        if value in active and str(value.name).startswith("stop_out"):
            context.warn(
                "JAX passes no gradient through these; --stop-gradient 'stop_out*' does the same", value
            )


def _refuse_inner_names(context: Context, tensors: Matcher) -> None:
    """A tensor in a function or a loop exists many times over, or not at all."""
    options = context.options
    names = {
        name for name in (*options.wrt, *options.of, *options.stop_gradient) if not tensors.is_exact(name)
    }
    for graph in list(all_graphs(context.model))[1:] if names else ():
        for value in defined(graph):
            if value.name in names:
                raise AutodiffError(
                    f"'{value.name}' is inside the graph '{graph.name}'. "
                    "--wrt, --of and --stop-gradient take tensors of the top graph only."
                )


def _choose_overrides(context: Context, aliases: Mapping[str, str]) -> None:
    options = context.options
    if not (options.save or options.recompute):
        return
    everywhere = Matcher((value for graph in all_graphs(context.model) for value in defined(graph)), aliases)
    choices = [(name, True) for name in options.save] + [(name, False) for name in options.recompute]
    if both := sorted(set(options.save) & set(options.recompute)):
        raise UsageError(f"'{both[0]}' is given to both --save and --recompute.")
    # Exact names come last, so that they win over globs.
    for pattern, save in sorted(choices, key=lambda choice: everywhere.is_exact(choice[0])):
        for value in everywhere.match("--save" if save else "--recompute", pattern):
            context.overrides[value.name or ""] = save


def _make_overridable(context: Context, selection: Selection) -> None:
    """List the required weights as inputs. From then on, nothing may rely on their values."""
    weights = [x for x in selection.wrt if x.is_initializer() and not x.is_graph_input()]
    context.model.graph.inputs.extend(weights)
    if any(facts_of(weight).data is not None for weight in weights):
        annotate(context, selection)
