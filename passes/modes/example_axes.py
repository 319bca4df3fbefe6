"""For `--per-example`: finds the axis of examples in each tensor, and leaves the model a batch of one."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnx_autodiff.compiler.autodiff.context import Context
from onnx_autodiff.compiler.build.extract import extract
from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.graph.graphs import all_nodes, describe, is_op, operands
from onnx_autodiff.compiler.shapes.facts import declare, facts_of
from onnx_autodiff.compiler.shapes.sizes import Size, Sizes, atoms_in
from onnx_autodiff.passes.base.infer_shapes import annotate
from onnx_autodiff.passes.base.results import Examples, Loss, Program, Selection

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
    compared = dict.fromkeys([*graph.outputs, *selection.of, *loss.predictions])
    compared = {x: None for x in compared if x in varying and x not in loss.tensors and x not in inputs}
    before = {x: facts_of(x).shape or () for x in (*ports, *compared)}
    declared = {x: x.shape for x in (*inputs, *graph.outputs)}
    batch = [(facts_of(x).shape or ())[axis] for x, axis in inputs.items()]
    whole = extract(context.model, "batch", [], list(compared))

    for x, axis in inputs.items():
        x.shape = ir.Shape([1 if i == axis else size for i, size in enumerate(x.shape or ())])
    for y in graph.outputs:
        y.shape = None if y in varying and y not in inputs and facts_of(y).shape is not None else y.shape
    annotate(context, selection)
    _refuse_fixed_batches(graph)
    for y in graph.outputs:
        if y.shape is None and y in varying:
            declare(y, facts_of(y))
    found = {x: own for x, shape in before.items() if (own := _axis(x, shape, batch, fixed)) is not None}
    single = extract(context.model, "example", [], list(compared))
    summed = [
        x.name or "" for x in compared if x not in found and (x in selection.of or x in loss.predictions)
    ]
    return Examples(
        {str(x.name): axis for x, axis in (inputs | found).items()}, declared, whole, single, summed, fixed
    )


def _input_axes(context: Context, loss: Loss, fixed: int | None) -> dict[ir.Value, int]:
    """Axis 0, unless the batch's name is on another. Beside a dynamic batch, a fixed size is shared."""
    ports = [x for x in context.model.graph.inputs if not x.is_initializer()]
    for port in ports:
        if port.shape is None or facts_of(port).containers:
            raise AutodiffError(f"{_REFUSAL} the input '{port.name}' is no tensor of a known rank.")
    shapes = {x: list(x.shape) for x in ports if x.shape}
    if not shapes:
        raise AutodiffError(f"{_REFUSAL} no input has an axis for them.")
    batch = min((shape[0] for shape in shapes.values()), key=lambda size: isinstance(size, int))
    is_named = not isinstance(batch, int) and batch.value is not None
    axes = {}
    for port, shape in shapes.items():
        if is_named and batch in shape:
            if shape.count(batch) > 1 and port not in loss.tensors:
                context.warn("Only the first of the axes that have the batch's name holds examples", port)
            axes[port] = shape.index(batch)
        elif not isinstance(shape[0], int) or shape[0] == fixed or (shape[0] == 1 and port in loss.tensors):
            axes[port] = 0
        else:
            context.warn("All examples share the inputs whose axis 0 is not the batch", port)
    return axes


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


def _axis(value: ir.Value, before: Sizes, batch: Sequence[Size], fixed: int | None) -> int | None:
    """Return the axis that grows with the batch. A scalar loss has none."""
    after, atoms = facts_of(value).shape or (), set(atoms_in(*batch))
    if len(after) != len(before):
        raise AutodiffError(f"{_REFUSAL} the rank of '{value.name}' depends on their number.")
    axes = [axis for axis, size in enumerate(before) if not atoms.isdisjoint(atoms_in(size))]
    if not axes and fixed != 1 and before[:1] == (fixed,):
        raise _fixed(f"'{value.name}'")
    if len(axes) > 1:
        raise AutodiffError(f"{_REFUSAL} '{value.name}' has them on two axes, so they affect each other.")
    may_be_first = bool(before) and (not isinstance(before[0], int) or before[0] == fixed)
    return axes[0] if axes else 0 if may_be_first else None
