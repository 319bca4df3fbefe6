"""Follows probabilities through the operators that move, pick or join entries, and through control flow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.build import control_flow
from onnx_autodiff.compiler.build.expr import Builder, Expr
from onnx_autodiff.compiler.graph.graphs import is_op, operands
from onnx_autodiff.compiler.graph.op_sets import BROADCASTS, RESHAPES
from onnx_autodiff.compiler.graph.ports import bodies
from onnx_autodiff.compiler.shapes.facts import facts_of, record
from onnx_autodiff.compiler.shapes.inference import attribute_values
from onnx_autodiff.compiler.shapes.sizes import product
from onnx_autodiff.training.probabilities.analysis import Analysis, rule
from onnx_autodiff.training.probabilities.forms import (
    Formula,
    Probabilities,
    combined,
    given,
    joined,
    rounded,
)

Found = Probabilities | None
PICKS = ("Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress", *BROADCASTS)
# Their results lie within the range of their first input.
BLENDS = ("Resize", "GridSample", "AveragePool", "MaxPool", "GlobalMaxPool")


@rule(*RESHAPES, *PICKS, "Transpose", "DepthToSpace", "SpaceToDepth", "ReverseSequence")
def _moved(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    if (x := a.read(node.inputs[0])) is None:
        return None

    def again(z: Expr) -> Expr:
        others = (None if value is None else z.op.wrap(value) for value in node.inputs[1:])
        return z.op.multi(node.op_type, len(node.outputs), z, *others, **attribute_values(node))[
            y.index() or 0
        ]

    axis = _moved_axis(node, y, x.axis)
    is_normalised = x.is_normalised and axis is not None and is_op(node, *RESHAPES, "Transpose")
    return replace(x.mapped(again), axis=axis, is_normalised=is_normalised)


def _moved_axis(node: ir.Node, y: ir.Value, axis: int | None) -> int | None:
    """Where the classes that lay along `axis` of the node's input lie in `y`. Both count from the end."""
    before, after = facts_of(operands(node)[0]).shape, facts_of(y).shape
    if axis is None or not before or not after:
        return None
    if is_op(node, *RESHAPES):  # The axis that provably runs through the same entries.
        run = before[axis], product(before[axis:][1:])
        axis = next((i for i in range(-len(after), 0) if (after[i], product(after[i:][1:])) == run), None)
    elif is_op(node, "Transpose"):
        order = list(node.attributes.get_ints("perm") or reversed(range(len(before))))
        axis = order.index(axis + len(before)) - len(before)
    elif is_op(node, "Gather"):
        taken, added = (
            node.attributes.get_int("axis", 0) % len(before) - len(before),
            len(after) - len(before),
        )
        axis = None if axis == taken and added else axis - added if axis < taken else axis
    elif not is_op(node, "Slice", "Split", *BROADCASTS, "ReverseSequence"):
        return None
    return None if axis is None or after[axis] == 1 else axis


@rule(*BLENDS, "Pad", "TopK", "Dropout", "ai.onnx.ml::ArrayFeatureExtractor")
def _blended(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    if y.index() or (x := a.read(node.inputs[0])) is None:
        return None
    third = [*node.inputs, None, None][2]
    if is_op(node, "Dropout") and (third is None or a.trace.number(third) == 0):
        return x
    if is_op(node, "Pad") and not _could_be(x, 0 if third is None else a.trace.number(third)):
        return None
    return None if x.is_partial else x.read_from(y)


@rule("Einsum")
def _permuted(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    equation = node.attributes["equation"].as_string().replace(" ", "")
    before, _, after = equation.partition("->")
    if sorted(before) != sorted(after) or (x := a.read(node.inputs[0])) is None:
        return None
    moved = x.mapped(lambda z: z.op.Einsum(z, equation=equation))
    return replace(moved, axis=None, is_normalised=False)


@rule("SequenceAt", "ConcatFromSequence")
def _unpacked(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    if not (parts := a.plain(_elements(operands(node)[0]))):
        return None
    found = combined(parts, parts[0].log, parts[0].logit)
    return replace(found, axis=None, scale=max(part.scale for part in parts)).read_from(y)


def _elements(sequence: ir.Value) -> list[ir.Value]:
    """The tensors that went into it, or nothing if some are unknown."""
    found: list[ir.Value] = []
    while (node := sequence.producer()) is not None:
        if is_op(node, "SequenceConstruct", "SequenceEmpty"):
            return found + operands(node)
        if is_op(node, "SplitToSequence"):
            return found + operands(node)[:1]
        if not is_op(node, "SequenceInsert"):
            break
        sequence, inserted, *_ = operands(node)
        found.append(inserted)
    return []


def _could_be(x: Probabilities, number: float | None) -> bool:
    return number is not None and (number <= 0 if x.is_logarithm else 0 <= number <= 1)


def _parts(a: Analysis, values: Sequence[ir.Value]) -> list[Probabilities]:
    """What each holds, if any holds probabilities. A constant is taken to be of that kind, if it can be."""
    found = [a.read(value) for value in values]
    if (model := next(filter(None, found), None)) is None:
        return []

    def other(value: ir.Value) -> Probabilities:
        with a.trace.recording():  # The formulas read it, and do not skip it.
            constant = a.trace.constant(value)
        if constant is not None and all(_could_be(model, float(number)) for number in constant.flat):
            return replace(rounded(model.origin, value), is_logarithm=model.is_logarithm).read_from(value)
        return Probabilities(model.origin, given(value), given(value), has_logits=False, is_partial=True)

    return [p or other(value) for p, value in zip(found, values, strict=True)]


@rule("Concat")
def _concatenated(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    axis = node.attributes["axis"].as_int()
    parts = _parts(a, operands(node))
    return joined(parts, lambda op, each: op.concat([f(op) for f in each], axis)) if parts else None


@rule("Where")
def _selected(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    condition, *choices = operands(node)
    if not (parts := _parts(a, choices)):
        return None
    found = joined(parts, lambda op, each: op.Where(op.wrap(condition), *(f(op) for f in each)))
    return None if found.is_partial else found


@rule("If")
def _branched(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    branches = [body.graph for body in bodies(node, {})]
    if not (parts := _parts(a, [graph.outputs[y.index() or 0] for graph in branches])):
        return None

    def new_output(op: Builder, formulas: list[Formula]) -> Expr:
        for graph, formula in zip(branches, formulas, strict=True):
            inner = Builder(op.context, graph, prefix="loss")
            dtype = control_flow.add_output(inner, formula(inner)).dtype
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = op.context.names.fresh("loss/If")
        record(node.outputs[-1], replace(facts_of(y), dtype=dtype, data=None))
        return op.wrap(node.outputs[-1])

    return joined(parts, new_output)


@rule("Loop", "Scan")
def _repeated(a: Analysis, y: ir.Value, node: ir.Node) -> Found:
    (body,) = bodies(node, {})
    x = a.read(next((inner for outer, inner in body.exits if outer is y), None))
    return None if x is None or x.is_partial else replace(x, axis=None).read_from(y)
