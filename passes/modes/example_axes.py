"""For `--per-example`: finds the axis of examples in each tensor, and leaves the model a batch of one."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.expr import Builder
from onnx_autodiff.compiler.build.extract import snapshot
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import all_nodes, describe, is_op, operands, redirect, rewire
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, Sizes, atoms_in
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.base.results import Examples, Loss, Program, Selection

Declared = int | ir.SymbolicDim
_FIXED, _BATCH = "fixed batch", "examples"
_REFUSAL = "--per-example computes each example as a batch of one, but"


def free_batch_axis(model: ir.Model) -> None:
    """Make a fixed batch size dynamic, before any pass or loss computes with it."""
    ports = {x: list(x.shape) for x in model.graph.inputs if x.shape and not x.is_initializer()}
    firsts = [shape[0] for shape in ports.values()]
    if firsts and all(isinstance(size, int) and size > 0 for size in firsts):
        model.graph.meta[_FIXED] = firsts[0]
        for port, (first, *others) in ports.items():
            port.shape = ir.Shape([_BATCH if first == firsts[0] else first, *others])


def single_out(program: Program, selection: Selection, loss: Loss) -> Examples:
    context, graph = program.context, program.context.model.graph
    norms = (node for node in all_nodes(context.model) if is_op(node, "BatchNormalization"))
    if program.statistics or any(node.attributes.get_int("training_mode") for node in norms):
        raise AutodiffError(
            f"{_REFUSAL} BatchNormalization in training mode lets the examples affect each other. "
            "Add --batch-norm frozen."
        )
    if any("groups" in entry for entry in loss.expectations.values()):
        raise AutodiffError(f"{_REFUSAL} a contrastive loss compares the examples with each other.")
    fixed = graph.meta.get(_FIXED)
    inputs = _input_axes(context, loss, fixed)
    varying = _from_examples(context, inputs)
    ports = [
        x for x in dict.fromkeys([*graph.outputs, *selection.tensors]) if x in varying and x not in inputs
    ]
    for value in ports:
        if facts_of(value).containers or facts_of(value).dtype is None:
            raise AutodiffError(f"{_REFUSAL} '{value.name}' is no tensor, so its examples cannot be stacked.")
    own = [x for x in graph.outputs if x not in loss.tensors or loss.files]
    compared = [
        x for x in dict.fromkeys([*own, *loss.predictions, *selection.of]) if x in varying and x not in inputs
    ]
    compared = [x for x in compared if x not in loss.tensors or x in own]
    judged = [x for x in compared if x in selection.of or x in loss.predictions]
    batch = [(facts_of(x).shape or ())[axis] for x, axis in inputs.items()]
    terms = [x for x in _last_with_examples(graph, judged, batch) if x not in compared]
    before = {x: facts_of(x).shape or () for x in (*ports, *compared, *terms)}
    declared = {x: x.shape for x in (*inputs, *graph.outputs)}
    varies = [y for y in graph.outputs if y in ports and facts_of(y).rank_varies and y.shape]
    whole = snapshot(context.model, "batch", [*compared, *terms])

    _take_one_example(context, selection, inputs, [y for y in graph.outputs if y in ports])
    for y in varies:
        if facts_of(y).rank == len(declared[y] or ()) - 1:
            _restore_squeezed_axis(context, y)
        before[y] = (batch[0], *(facts_of(y).shape or ())[1:]) if facts_of(y).shape else ()
        y.shape = declare(y, facts_of(y)).shape or declared[y]
    found = {x: axis for x, shape in before.items() for axis in _axis(x, shape, batch, fixed)}
    return Examples(
        {str(x.name): axis for x, axis in (inputs | found).items()},
        declared,
        whole,
        snapshot(context.model, "example", [*compared, *terms]),
        [str(x.name) for x in judged if x not in found],
        [str(x.name) for x in terms],
        fixed,
        bool(varies),
    )


def _take_one_example(
    context: Context, selection: Selection, inputs: Mapping[ir.Value, int], outputs: Sequence[ir.Value]
) -> None:
    for x, axis in inputs.items():
        x.shape = ir.Shape([1 if i == axis else size for i, size in enumerate(x.shape or ())])
    inferred = [y for y in outputs if facts_of(y).shape is not None]
    for y in inferred:
        y.shape = None
    annotate(context, selection)
    _refuse_fixed_batches(context.model.graph)
    for y in inferred:
        declare(y, facts_of(y))


def _input_axes(context: Context, loss: Loss, fixed: int | None) -> dict[ir.Value, int]:
    """Axis 0, unless the batch's name is on another. Beside a dynamic batch, a fixed size is shared."""
    ports = [x for x in context.model.graph.inputs if not x.is_initializer()]
    for port in ports:
        if port.shape is None or facts_of(port).containers:
            raise AutodiffError(f"{_REFUSAL} the input '{port.name}' is no tensor of a known rank.")
    shapes = {x: list(x.shape) for x in ports if x.shape}
    if not shapes:
        raise AutodiffError(f"{_REFUSAL} no input has an axis for them.")
    batch = _batch_size(list(shapes.values()))
    # Such as the tokens, for a mask or for positions that all examples share.
    others = [n for shape in shapes.values() if batch in shape for n in shape if _is_named(n) and n != batch]
    axes = {}
    for port, shape in shapes.items():
        if _is_named(batch) and batch in shape:
            if shape.count(batch) > 1 and port not in loss.tensors:
                context.warn("Only the first of the axes that have the batch's name holds examples", port)
            axes[port] = shape.index(batch)
        elif (
            port in loss.tensors or shape[0] == fixed or not (isinstance(shape[0], int) or shape[0] in others)
        ):
            axes[port] = 0
        else:
            context.warn("All examples share the inputs whose axis 0 is not the batch", port)
    return axes


def _batch_size(shapes: Sequence[Sequence[Declared]]) -> Declared:
    """Return the first dynamic axis 0 that is no later axis of another input with a dynamic axis 0."""
    later = [
        n
        for first, *rest in shapes
        if not isinstance(first, int)
        for n in rest
        if _is_named(n) and n != first
    ]
    return min((shape[0] for shape in shapes), key=lambda size: (isinstance(size, int), size in later))


def _is_named(size: Declared) -> bool:
    return not isinstance(size, int) and size.value is not None


def _last_with_examples(
    graph: ir.Graph, totals: Collection[ir.Value], batch: Sequence[Size]
) -> list[ir.Value]:
    """Return the tensors with a row for each example from which `totals` are reduced."""
    atoms, pending, found = set(atoms_in(*batch)), set(totals), []
    for node in reversed(graph):
        for y in pending.intersection(node.outputs):
            facts = facts_of(y)
            if facts.dtype is None or not facts.dtype.is_floating_point() or facts.containers:
                continue
            if facts.static_shape is not None or facts.shape is None:
                pending.update(operands(node))
            elif sum(not atoms.isdisjoint(atoms_in(size)) for size in facts.shape) == 1:
                found.append(y)
    return found


def _restore_squeezed_axis(context: Context, y: ir.Value) -> None:
    """A Squeeze without axes also drops a batch of one."""
    op, producer = Builder(context, prefix=f"{y.name}/example"), y.producer()
    assert producer is not None
    raw = op.placeholder(f"{y.name}/squeezed", facts_of(y)).value
    redirect(y, raw)
    producer = rewire(producer, producer.inputs, [raw if x is y else x for x in producer.outputs])
    whole = op.wrap(raw).unsqueeze(0)
    op.append(ir.Node("", "Identity", [whole.value], outputs=[y]), [whole.facts])
    producer.append(op.release())


def _from_examples(context: Context, inputs: Collection[ir.Value]) -> set[ir.Value]:
    found = set(inputs)
    for node in context.model.graph:
        effect = context.effects.of_node(node)
        if effect.random or not found.isdisjoint(operands(node)):
            if effect.side_effect:
                raise AutodiffError(f"{_REFUSAL} {describe(node)} has a side effect, and must run only once.")
            found.update(node.outputs)
    return found


def _refuse_fixed_batches(graph: ir.Graph) -> None:
    for node in graph:
        if is_op(node, "Reshape"):
            given, wanted = (facts_of(x).static_shape for x in (operands(node)[0], node.outputs[0]))
            if given is not None and wanted is not None and math.prod(given) != math.prod(wanted):
                raise _fixed(describe(node))


def _fixed(place: str) -> AutodiffError:
    return AutodiffError(
        f"{_REFUSAL} {place} fixes the batch size. Export the model with a dynamic batch axis."
    )


def _axis(value: ir.Value, before: Sizes, batch: Sequence[Size], fixed: int | None) -> list[int]:
    """Return the axis that grows with the batch, if there is one. A scalar loss has none."""
    after, atoms = facts_of(value).shape or (), set(atoms_in(*batch))
    if before and len(after) != len(before):
        raise AutodiffError(f"{_REFUSAL} the rank of '{value.name}' depends on their number.")
    axes = [axis for axis, size in enumerate(before) if not atoms.isdisjoint(atoms_in(size))]
    if not axes and fixed != 1 and before[:1] == (fixed,):
        raise _fixed(f"'{value.name}'")
    if len(axes) > 1:
        raise AutodiffError(f"{_REFUSAL} '{value.name}' has them on two axes, so they affect each other.")
    may_be_first = bool(before) and (not isinstance(before[0], int) or before[0] == fixed)
    return axes or [0] * may_be_first
