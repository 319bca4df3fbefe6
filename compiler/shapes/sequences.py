"""What is known of sequences and optionals, and of the tensors that come out of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from onnx_autodiff.compiler.shapes.facts import Facts, common
from onnx_autodiff.compiler.shapes.operators import Inferred, concat, numbers, shape_rule


@shape_rule("SequenceEmpty")
def sequence_empty(*, dtype: int = ir.DataType.FLOAT) -> Inferred:
    return [Facts(ir.DataType(dtype), containers=("sequence",), empty=True)]


@shape_rule("SequenceConstruct")
def sequence_construct(*tensors: Facts) -> Inferred:
    return [sequence_of(tensors)]


@shape_rule("ConcatFromSequence")
def concat_from_sequence(sequence: Facts, *, axis: int, new_axis: int = 0) -> Inferred:
    if not sequence.items:
        return None
    return concat(*(x.with_axis(axis, 1) if new_axis else x for x in sequence.items), axis=axis)


@shape_rule("SplitToSequence")
def split_to_sequence(x: Facts, split: Facts | None = None, *, axis: int = 0, keepdims: int = 1) -> Inferred:
    # Unlike onnx, onnxruntime also drops the axis when `split` is a scalar.
    dropped = not keepdims and (split is None or (split.shape == () and numbers(split) in (None, [1])))
    return [x.without_axis(axis).inside("sequence")] if dropped else None


@shape_rule("SequenceInsert")
def sequence_insert(sequence: Facts, tensor: Facts, position: Facts | None = None) -> Inferred:
    return [mixed([sequence, tensor.inside("sequence")])]


@shape_rule("SequenceAt OptionalGetElement")
def take_out(container: Facts, position: Facts | None = None) -> Inferred:
    if container.items and (index := numbers(position)):
        return [container.items[index[0]]]
    plain = position is None and container.containers[:1] != ("optional",)
    return [container if plain else container.element()]


def sequence_of(tensors: Sequence[Facts]) -> Facts:
    joined = mixed([tensor.inside("sequence") for tensor in tensors])
    return replace(joined, items=tuple(tensor.without_data() for tensor in tensors))


def by_position(inputs: Sequence[Facts]) -> list[list[Facts]]:
    """Return what a SequenceMap's body is given at each position, or nothing if the length is not fixed."""
    count = len(inputs[0].items or ())
    if any(len(x.items or ()) != count for x in inputs if x.containers):
        return []
    return [[x.items[position] if x.items else x for x in inputs] for position in range(count)]


def mixed(sequences: Sequence[Facts]) -> Facts:
    """Return the facts of a sequence that holds tensors from all of `sequences`."""
    joined = common(sequences)
    shapes = [facts.shape for facts in sequences if facts.shape is not None]
    differing = {i for i, n in enumerate(joined.shape or ()) if any(shape[i] != n for shape in shapes)}
    return replace(joined, ragged=joined.ragged | differing)
